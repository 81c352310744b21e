# Three Clusters of one class for the sandbox, with a FleetPolicy and a RolloutPlan. docs/guides/fleet-rollout.md uses them.
apiVersion: capstan.cluster.x-k8s.io/v1alpha1
kind: FleetPolicy
metadata:
  name: rings
spec:
  clusterSelector:
    matchExpressions:
    - {key: ring, operator: Exists}
  budget: {maxDisrupted: 1}
  # These times are short so that you need not wait. For real hosts, start with 45m and a soak of a day.
  progressDeadline: 90s
  deletionProtection: true
---
apiVersion: capstan.cluster.x-k8s.io/v1alpha1
kind: RolloutPlan
metadata:
  name: standard
spec:
  className: standard
  settle: 5s
  waves:
  - {name: canary, clusterSelector: {matchLabels: {ring: canary}}, soak: 30s}
  - {name: early, clusterSelector: {matchLabels: {ring: early}}}
  - {name: rest, maxConcurrent: 10%, needsApproval: true}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: LocalClusterTemplate
metadata:
  name: standard
spec:
  template:
    spec: {}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: LocalMachineTemplate
metadata:
  name: standard
spec:
  template:
    spec: {}
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlaneTemplate
metadata:
  name: standard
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
  name: standard
spec:
  template:
    spec:
      files:
      - {path: /etc/motd, content: first}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: ClusterClass
metadata:
  name: standard
spec:
  infrastructure:
    templateRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1, kind: LocalClusterTemplate, name: standard}
  controlPlane:
    templateRef: {apiVersion: controlplane.cluster.x-k8s.io/v1beta2, kind: KubeadmControlPlaneTemplate, name: standard}
    machineInfrastructure:
      templateRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1, kind: LocalMachineTemplate, name: standard}
  workers:
    machineDeployments:
    - class: worker
      bootstrap:
        templateRef: {apiVersion: bootstrap.cluster.x-k8s.io/v1beta2, kind: KubeadmConfigTemplate, name: standard}
      infrastructure:
        templateRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1, kind: LocalMachineTemplate, name: standard}
      healthCheck:
        checks:
          unhealthyNodeConditions:
          - {type: Ready, status: Unknown, timeoutSeconds: 20}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: dev
  labels: {ring: canary}
spec:
  topology:
    classRef: {name: standard}
    version: v1.34.3
    controlPlane: {replicas: 1}
    workers:
      machineDeployments:
      - {class: worker, name: dev, replicas: 2}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: staging
  labels: {ring: early}
spec:
  topology:
    classRef: {name: standard}
    version: v1.34.3
    controlPlane: {replicas: 1}
    workers:
      machineDeployments:
      - {class: worker, name: staging, replicas: 2}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: prod
  labels: {ring: rest}
spec:
  topology:
    classRef: {name: standard}
    version: v1.34.3
    controlPlane: {replicas: 1}
    workers:
      machineDeployments:
      - {class: worker, name: prod, replicas: 2}
