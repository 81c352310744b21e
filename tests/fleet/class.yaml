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
metadata: {name: $SIZE}
spec: {template: {spec: {size: $SIZE}}}
---
apiVersion: test.cluster.x-k8s.io/v1
kind: BootstrapConfigTemplate
metadata: {name: base}
spec: {template: {spec: {commands: [join]}}}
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
    - class: worker
      bootstrap:
        templateRef: {apiVersion: test.cluster.x-k8s.io/v1, kind: BootstrapConfigTemplate, name: base}
      infrastructure:
        templateRef: {apiVersion: test.cluster.x-k8s.io/v1, kind: InfraMachineTemplate, name: $SIZE}
      healthCheck:
        checks:
          unhealthyNodeConditions:
          - {type: Ready, status: Unknown, timeoutSeconds: 1}
          - {type: Ready, status: "False", timeoutSeconds: 1}
  variables:
  - name: image
    required: true
    schema: {openAPIV3Schema: {type: string, default: debian-12}}
  patches:
  - name: image
    definitions:
    - selector:
        apiVersion: test.cluster.x-k8s.io/v1
        kind: InfraMachineTemplate
        matchResources: {machineDeploymentClass: {names: [worker]}}
      jsonPatches:
      - {op: add, path: /spec/template/spec/image, valueFrom: {variable: image}}
