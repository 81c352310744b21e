# setup.rs changes the control plane, and adds the patches that a rollout comes from.
apiVersion: test.cluster.x-k8s.io/v1
kind: InfraClusterTemplate
metadata: {name: base}
spec: {template: {spec: {network: private}}}
---
apiVersion: test.cluster.x-k8s.io/v1
kind: InfraClusterTemplate
metadata: {name: for-machines}
spec: {template: {spec: {isForMachines: true}}}
---
apiVersion: test.cluster.x-k8s.io/v1
kind: HostedControlPlaneTemplate
metadata: {name: base}
spec: {template: {spec: {tier: standard}}}
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlaneTemplate
metadata: {name: base}
spec: {template: {spec: {kubeadmConfigSpec: {clusterConfiguration: {encryptionAlgorithm: ECDSA-P256}}}}}
---
apiVersion: test.cluster.x-k8s.io/v1
kind: InfraMachineTemplate
metadata: {name: base}
spec: {template: {spec: {size: 0}}}
---
apiVersion: test.cluster.x-k8s.io/v1
kind: InfraMachinePoolTemplate
metadata: {name: base}
spec: {template: {spec: {size: 0}}}
---
apiVersion: test.cluster.x-k8s.io/v1
kind: BootstrapConfigTemplate
metadata: {name: base}
spec: {template: {spec: {commands: [join]}}}
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata: {name: base}
spec: {template: {spec: {preKubeadmCommands: [date]}}}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: ClusterClass
metadata: {name: standard}
spec:
  infrastructure:
    templateRef: {apiVersion: test.cluster.x-k8s.io/v1, kind: InfraClusterTemplate, name: base}
  controlPlane:
    templateRef: {apiVersion: test.cluster.x-k8s.io/v1, kind: HostedControlPlaneTemplate, name: base}
  workers:
    machineDeployments:
    - class: scripted
      bootstrap: &scripted
        templateRef: {apiVersion: test.cluster.x-k8s.io/v1, kind: BootstrapConfigTemplate, name: base}
      infrastructure: &infrastructure
        templateRef: {apiVersion: test.cluster.x-k8s.io/v1, kind: InfraMachineTemplate, name: base}
      healthCheck: &check
        checks:
          unhealthyNodeConditions:
          - {type: Ready, status: Unknown, timeoutSeconds: 1}
          - {type: Ready, status: "False", timeoutSeconds: 1}
    - class: kubeadm
      bootstrap:
        templateRef: {apiVersion: bootstrap.cluster.x-k8s.io/v1beta2, kind: KubeadmConfigTemplate, name: base}
      infrastructure: *infrastructure
      healthCheck: *check
    machinePools:
    - class: pool
      bootstrap: *scripted
      infrastructure:
        templateRef: {apiVersion: test.cluster.x-k8s.io/v1, kind: InfraMachinePoolTemplate, name: base}
  variables:
  - name: revision
    required: true
    schema: {openAPIV3Schema: {type: integer}}
