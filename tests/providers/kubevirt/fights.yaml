# The Cluster comes last.
apiVersion: v1
kind: Secret
metadata: {name: keys}
stringData: {pub: ssh-ed25519 AAAA user}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtClusterTemplate
metadata: {name: demo}
spec:
  template:
    spec:
      sshKeys: {dataSecretName: keys}
      # Otherwise the provider would report the address of its own Service, before Kamaji has one.
      controlPlaneServiceTemplate: {spec: {type: LoadBalancer}}
---
apiVersion: controlplane.cluster.x-k8s.io/v1alpha1
kind: KamajiControlPlaneTemplate
metadata: {name: demo}
spec:
  template:
    spec:
      addons: {coreDNS: {}, kubeProxy: {}}
      apiServer: {extraArgs: [], extraVolumeMounts: []}
      controllerManager: {extraArgs: []}
      scheduler: {extraArgs: []}
      deployment: {extraContainers: [], extraVolumes: [], tolerations: []}
      network: {certSANs: [api.example.com]}
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata: {name: demo}
spec: {template: {spec: {preKubeadmCommands: [swapoff -a]}}}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: ClusterClass
metadata: {name: demo}
spec:
  infrastructure:
    templateRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1, kind: KubevirtClusterTemplate, name: demo}
  controlPlane:
    templateRef: {apiVersion: controlplane.cluster.x-k8s.io/v1alpha1, kind: KamajiControlPlaneTemplate, name: demo}
  workers:
    machineDeployments:
    - class: worker
      bootstrap:
        templateRef: {apiVersion: bootstrap.cluster.x-k8s.io/v1beta2, kind: KubeadmConfigTemplate, name: demo}
      infrastructure:
        templateRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1, kind: KubevirtMachineTemplate, name: small}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata: {name: demo}
spec:
  topology:
    classRef: {name: demo}
    version: v1.32.1
    controlPlane: {replicas: 1}
    workers:
      machineDeployments: [{class: worker, name: a, replicas: 1}]
