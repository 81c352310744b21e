# A class for Clusters that tests add, and the Cluster `plain`, which has no class and no control plane provider.
apiVersion: test.cluster.x-k8s.io/v1
kind: InfraClusterTemplate
metadata: {name: base}
spec: {template: {spec: {region: north}}}
---
apiVersion: test.cluster.x-k8s.io/v1
kind: HostedControlPlaneTemplate
metadata: {name: base}
spec: {template: {metadata: {labels: {tier: gold}}, spec: {tier: gold}}}
---
apiVersion: test.cluster.x-k8s.io/v1
kind: InfraMachineTemplate
metadata: {name: base, annotations: {example.com/note: kept}}
spec: {template: {metadata: {labels: {rack: a}}, spec: {disks: [{gigabytes: 40}]}}}
---
apiVersion: test.cluster.x-k8s.io/v1
kind: InfraMachinePoolTemplate
metadata: {name: base}
spec: {template: {spec: {spot: true}}}
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata: {name: base}
spec:
  template:
    spec:
      joinConfiguration:
        nodeRegistration:
          kubeletExtraArgs: [{name: v, value: "2"}]
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: ClusterClass
metadata: {name: standard}
spec:
  infrastructure:
    templateRef: {apiVersion: test.cluster.x-k8s.io/v1, kind: InfraClusterTemplate, name: base}
  controlPlane:
    templateRef: {apiVersion: test.cluster.x-k8s.io/v1, kind: HostedControlPlaneTemplate, name: base}
    machineInfrastructure: &hosts
      templateRef: {apiVersion: test.cluster.x-k8s.io/v1, kind: InfraMachineTemplate, name: base}
    healthCheck: &check
      checks:
        unhealthyNodeConditions: [{type: Ready, status: Unknown, timeoutSeconds: 300}]
  workers:
    machineDeployments:
    - class: worker
      metadata: {labels: {node-role.kubernetes.io/worker: ""}, annotations: {example.com/team: red}}
      bootstrap: &bootstrap
        templateRef: {apiVersion: bootstrap.cluster.x-k8s.io/v1beta2, kind: KubeadmConfigTemplate, name: base}
      infrastructure: *hosts
      healthCheck: *check
      deletion: {nodeDrainTimeoutSeconds: 60}
      taints: [{key: example.com/dedicated, effect: NoSchedule, propagation: Always}]
    machinePools:
    - class: spot
      bootstrap: *bootstrap
      infrastructure:
        templateRef: {apiVersion: test.cluster.x-k8s.io/v1, kind: InfraMachinePoolTemplate, name: base}
  variables:
  - name: size
    required: true
    schema: {openAPIV3Schema: {type: string, default: small}}
  - name: limits
    required: true
    schema:
      openAPIV3Schema:
        type: object
        default: {}
        properties:
          pods: {type: integer, default: 110}
          bytes: {type: integer, default: 10000000}
  patches:
  - name: workers
    definitions:
    - selector:
        apiVersion: test.cluster.x-k8s.io/v1
        kind: InfraMachineTemplate
        matchResources: {controlPlane: true, machineDeploymentClass: {names: [worker]}}
      jsonPatches:
      - {op: add, path: /spec/template/spec/size, valueFrom: {variable: size}}
    - selector:
        apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
        kind: KubeadmConfigTemplate
        matchResources: {machineDeploymentClass: {names: ["*"]}}
      jsonPatches:
      - op: add
        path: /spec/template/spec/files
        valueFrom:
          template: |
            - path: /etc/limits
              content: |
                {{ .builtin.cluster.name | upper }} {{ .builtin.machineDeployment.version }} {{ .limits.bytes }}
                {{ toJson .limits }} {{ .builtin.machineDeployment.name | sha256sum | trunc 8 }}
---
apiVersion: test.cluster.x-k8s.io/v1
kind: InfraCluster
metadata: {name: plain}
spec: {region: south}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata: {name: plain}
spec:
  infrastructureRef: {apiGroup: test.cluster.x-k8s.io, kind: InfraCluster, name: plain}
---
apiVersion: test.cluster.x-k8s.io/v1
kind: InfraMachine
metadata: {name: plain-first}
spec: {size: large}
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfig
metadata: {name: plain-first}
spec:
  clusterConfiguration: {encryptionAlgorithm: ECDSA-P256}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Machine
metadata: {name: plain-first, labels: {cluster.x-k8s.io/control-plane: ""}}
spec:
  clusterName: plain
  version: v1.34.3
  bootstrap:
    configRef: {apiGroup: bootstrap.cluster.x-k8s.io, kind: KubeadmConfig, name: plain-first}
  infrastructureRef: {apiGroup: test.cluster.x-k8s.io, kind: InfraMachine, name: plain-first}
---
apiVersion: test.cluster.x-k8s.io/v1
kind: InfraMachineTemplate
metadata: {name: plain}
spec: {template: {spec: {size: small}}}
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata: {name: plain}
spec: {template: {spec: {preKubeadmCommands: [swapoff --all]}}}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineDeployment
metadata: {name: plain-web, annotations: {example.com/team: blue}}
spec:
  clusterName: plain
  replicas: 2
  selector: {}
  template:
    metadata: {labels: {role: web}}
    spec:
      clusterName: plain
      version: v1.34.3
      bootstrap:
        configRef: {apiGroup: bootstrap.cluster.x-k8s.io, kind: KubeadmConfigTemplate, name: plain}
      infrastructureRef: {apiGroup: test.cluster.x-k8s.io, kind: InfraMachineTemplate, name: plain}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineSet
metadata: {name: plain-batch}
spec:
  clusterName: plain
  replicas: 1
  selector: {}
  template:
    spec:
      clusterName: plain
      bootstrap: {dataSecretName: ready-made}
      infrastructureRef: {apiGroup: test.cluster.x-k8s.io, kind: InfraMachineTemplate, name: plain}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineHealthCheck
metadata: {name: plain-web}
spec:
  clusterName: plain
  selector: {matchLabels: {role: web}}
  checks:
    unhealthyNodeConditions: [{type: Ready, status: "False", timeoutSeconds: 300}]
