# A class that uses the extension which `capstan sandbox extension` runs, and a Cluster that is built from it.
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: LocalClusterTemplate
metadata:
  name: extended
spec:
  template:
    spec: {}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: LocalMachineTemplate
metadata:
  name: extended
spec:
  template:
    spec: {}
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlaneTemplate
metadata:
  name: extended
spec:
  template:
    spec:
      kubeadmConfigSpec:
        clusterConfiguration:
          encryptionAlgorithm: ECDSA-P256
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata:
  name: extended
spec:
  template:
    spec:
      joinConfiguration:
        nodeRegistration:
          kubeletExtraArgs:
          - {name: v, value: "2"}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: ClusterClass
metadata:
  name: extended
spec:
  infrastructure:
    templateRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1, kind: LocalClusterTemplate, name: extended}
  controlPlane:
    templateRef: {apiVersion: controlplane.cluster.x-k8s.io/v1beta2, kind: KubeadmControlPlaneTemplate, name: extended}
    machineInfrastructure:
      templateRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1, kind: LocalMachineTemplate, name: extended}
  workers:
    machineDeployments:
    - class: worker
      bootstrap:
        templateRef: {apiVersion: bootstrap.cluster.x-k8s.io/v1beta2, kind: KubeadmConfigTemplate, name: extended}
      infrastructure:
        templateRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1, kind: LocalMachineTemplate, name: extended}
  patches:
  - name: motd
    external:
      discoverVariablesExtension: discover-variables.example
      generatePatchesExtension: generate-patches.example
      validateTopologyExtension: validate-topology.example
  upgrade:
    external:
      generateUpgradePlanExtension: generate-upgrade-plan.example
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: extended
spec:
  topology:
    classRef: {name: extended}
    version: v1.34.3
    controlPlane: {replicas: 1}
    variables:
    - {name: motd, value: Hello}
    workers:
      machineDeployments:
      - class: worker
        name: web
        replicas: 2
        # With no Machine to spare, an update in place would first need one new Machine.
        rollout:
          strategy:
            type: RollingUpdate
            rollingUpdate: {maxUnavailable: 1}
