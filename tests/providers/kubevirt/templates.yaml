# An image's tag is the version of its kubelet.
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtMachineTemplate
metadata: {name: small}
spec:
  template:
    spec:
      virtualMachineBootstrapCheck: {checkStrategy: none}
      virtualMachineTemplate:
        spec:
          runStrategy: Always
          template:
            spec:
              domain:
                cpu: {cores: 2}
                devices: {disks: [{name: root, disk: {bus: virtio}}]}
              volumes: [{name: root, containerDisk: {image: "example.com/node:v1.32.1"}}]
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtMachineTemplate
metadata: {name: large}
spec:
  template:
    spec:
      virtualMachineBootstrapCheck: {checkStrategy: none}
      virtualMachineTemplate:
        spec:
          runStrategy: Always
          template:
            spec:
              domain:
                cpu: {cores: 8}
                devices: {disks: [{name: root, disk: {bus: virtio}}]}
              volumes: [{name: root, containerDisk: {image: "example.com/node:v1.32.1"}}]
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: KubevirtMachineTemplate
metadata: {name: new}
spec:
  template:
    spec:
      virtualMachineBootstrapCheck: {checkStrategy: none}
      virtualMachineTemplate:
        spec:
          runStrategy: Always
          template:
            spec:
              domain:
                cpu: {cores: 2}
                devices: {disks: [{name: root, disk: {bus: virtio}}]}
              volumes: [{name: root, containerDisk: {image: "example.com/node:v1.33.1"}}]
