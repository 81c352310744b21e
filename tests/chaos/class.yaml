apiVersion: test.cluster.x-k8s.io/v1
kind: InfraClusterTemplate
metadata: {name: base}
spec: {template: {spec: {network: private}}}
---
apiVersion: test.cluster.x-k8s.io/v1
kind: HostedControlPlaneTemplate
metadata: {name: base}
spec: {template: {spec: {tier: standard}}}
---
apiVersion: test.cluster.x-k8s.io/v1
kind: InfraMachineTemplate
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
      bootstrap:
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
  variables:
  - name: size
    required: true
    schema: {openAPIV3Schema: {type: integer}}
  patches:
  - name: size
    definitions:
    - selector:
        apiVersion: test.cluster.x-k8s.io/v1
        kind: InfraMachineTemplate
        matchResources: {machineDeploymentClass: {names: [scripted, kubeadm]}}
      jsonPatches:
      - {op: replace, path: /spec/template/spec/size, valueFrom: {variable: size}}
