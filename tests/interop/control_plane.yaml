# The Cluster comes last.
apiVersion: test.cluster.x-k8s.io/v1
kind: InfraClusterTemplate
metadata: {name: kubeadm}
spec: {template: {spec: {region: north}}}
---
apiVersion: test.cluster.x-k8s.io/v1
kind: InfraMachineTemplate
metadata: {name: kubeadm}
spec: {template: {spec: {size: large}}}
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta1
kind: KubeadmControlPlaneTemplate
metadata: {name: kubeadm}
spec:
  template:
    spec:
      machineTemplate: {nodeDrainTimeout: 1m}
      kubeadmConfigSpec:
        clusterConfiguration:
          encryptionAlgorithm: ECDSA-P256
          apiServer: {timeoutForControlPlane: 5m, extraArgs: {v: "2"}}
          etcd:
            external: {endpoints: ["https://127.0.0.1:2379"], caFile: /a/ca.crt, certFile: /a/b.crt, keyFile: /a/b.key}
        initConfiguration:
          nodeRegistration: {kubeletExtraArgs: {v: "1"}}
        joinConfiguration:
          nodeRegistration: {kubeletExtraArgs: {v: "3"}}
        files: [{path: /etc/motd, content: hello}]
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: ClusterClass
metadata: {name: kubeadm}
spec:
  infrastructure:
    templateRef: {apiVersion: test.cluster.x-k8s.io/v1, kind: InfraClusterTemplate, name: kubeadm}
  controlPlane:
    metadata: {labels: {example.com/tier: gold}}
    templateRef: {apiVersion: controlplane.cluster.x-k8s.io/v1beta2, kind: KubeadmControlPlaneTemplate, name: kubeadm}
    machineInfrastructure:
      templateRef: {apiVersion: test.cluster.x-k8s.io/v1, kind: InfraMachineTemplate, name: kubeadm}
    healthCheck:
      checks:
        unhealthyNodeConditions: [{type: Ready, status: Unknown, timeoutSeconds: 300}]
  variables:
  - name: verbosity
    required: true
    schema: {openAPIV3Schema: {type: integer, default: 1}}
  patches:
  - name: verbosity
    definitions:
    - selector:
        apiVersion: controlplane.cluster.x-k8s.io/v1beta2
        kind: KubeadmControlPlaneTemplate
        matchResources: {controlPlane: true}
      jsonPatches:
      - {op: add, path: /spec/template/spec/kubeadmConfigSpec/verbosity, valueFrom: {variable: verbosity}}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata: {name: kubeadm}
spec:
  topology:
    classRef: {name: kubeadm}
    version: v1.34.3
    controlPlane: {replicas: 2}
