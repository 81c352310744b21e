apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: simulator
  labels: {cluster.x-k8s.io/aggregate-to-manager: "true"}
rules:
- {apiGroups: [test.cluster.x-k8s.io], resources: ["*"], verbs: ["*"]}
---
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
metadata: {name: small}
spec: {template: {spec: {size: small, disks: [{gigabytes: 40}]}}}
---
apiVersion: test.cluster.x-k8s.io/v1
kind: InfraMachineTemplate
metadata: {name: large}
spec: {template: {spec: {size: large, disks: [{gigabytes: 40}]}}}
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
        templateRef: {apiVersion: test.cluster.x-k8s.io/v1, kind: InfraMachineTemplate, name: small}
      rollout:
        strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}}
      healthCheck:
        checks:
          # A whole fleet is made at once here, which can take longer than the default allows one host.
          nodeStartupTimeoutSeconds: 7200
          unhealthyNodeConditions:
          - {type: Ready, status: Unknown, timeoutSeconds: 300}
          - {type: Ready, status: "False", timeoutSeconds: 300}
  variables:
  - name: region
    required: true
    schema: {openAPIV3Schema: {type: string, default: north, enum: [north, south]}}
  - name: maxPods
    required: true
    schema: {openAPIV3Schema: {type: integer, default: 110, minimum: 10}}
  patches:
  - name: region
    definitions:
    - selector:
        apiVersion: test.cluster.x-k8s.io/v1
        kind: InfraClusterTemplate
        matchResources: {infrastructureCluster: true}
      jsonPatches:
      - {op: add, path: /spec/template/spec/region, valueFrom: {variable: region}}
  - name: workers
    enabledIf: '{{ ne .region "" }}'
    definitions:
    - selector:
        apiVersion: test.cluster.x-k8s.io/v1
        kind: InfraMachineTemplate
        matchResources: {machineDeploymentClass: {names: [worker]}}
      jsonPatches:
      - op: add
        path: /spec/template/spec/image
        valueFrom: {template: 'debian-{{ .builtin.machineDeployment.version | replace "." "-" }}-{{ .region }}'}
    - selector:
        apiVersion: test.cluster.x-k8s.io/v1
        kind: BootstrapConfigTemplate
        matchResources: {machineDeploymentClass: {names: [worker]}}
      jsonPatches:
      - op: add
        path: /spec/template/spec/files
        valueFrom:
          template: |
            - path: /etc/kubelet.env
              content: CLUSTER={{ .builtin.cluster.name }} MAX_PODS={{ .maxPods }}
