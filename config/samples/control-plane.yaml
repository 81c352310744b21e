# The sandbox's example with Capstan's own ControlPlane kind. Apply it after `capstan sandbox up --no-example`.
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: demo
spec:
  infrastructureRef:
    apiGroup: infrastructure.cluster.x-k8s.io
    kind: LocalCluster
    name: demo
  controlPlaneRef:
    apiGroup: controlplane.cluster.x-k8s.io
    kind: ControlPlane
    name: demo
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: LocalCluster
metadata:
  name: demo
spec:
  failureDomains:
  - {name: zone-a, controlPlane: true}
  - {name: zone-b, controlPlane: true}
  - {name: zone-c, controlPlane: true}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: LocalMachineTemplate
metadata:
  name: demo-control-plane
spec:
  template:
    spec: {}
---
apiVersion: controlplane.cluster.x-k8s.io/v1alpha1
kind: ControlPlane
metadata:
  name: demo
spec:
  replicas: 1
  version: v1.34.3
  machineTemplate:
    spec:
      infrastructureRef:
        apiGroup: infrastructure.cluster.x-k8s.io
        kind: LocalMachineTemplate
        name: demo-control-plane
  bootstrap:
    spec:
      clusterConfiguration:
        # Quicker to generate than the default, RSA-2048.
        encryptionAlgorithm: ECDSA-P256
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: LocalMachinePool
metadata:
  name: demo-workers
spec: {}
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfig
metadata:
  name: demo-workers
spec:
  joinConfiguration:
    nodeRegistration:
      kubeletExtraArgs:
      - {name: node-labels, value: pool=demo-workers}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachinePool
metadata:
  name: demo-workers
spec:
  clusterName: demo
  replicas: 2
  failureDomains: [zone-a, zone-b, zone-c]
  template:
    spec:
      clusterName: demo
      version: v1.34.3
      bootstrap:
        configRef:
          apiGroup: bootstrap.cluster.x-k8s.io
          kind: KubeadmConfig
          name: demo-workers
      infrastructureRef:
        apiGroup: infrastructure.cluster.x-k8s.io
        kind: LocalMachinePool
        name: demo-workers
