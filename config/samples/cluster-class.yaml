# A class for the sandbox, and a Cluster that is built from it. To upgrade the control plane and then the workers:
#
#   kubectl patch cluster classy --type merge --patch '{"spec":{"topology":{"version":"v1.34.3"}}}'
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: LocalClusterTemplate
metadata:
  name: local
spec:
  template:
    spec: {}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: LocalMachineTemplate
metadata:
  name: local
spec:
  template:
    spec: {}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: LocalMachinePoolTemplate
metadata:
  name: local
spec:
  template:
    spec: {}
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlaneTemplate
metadata:
  name: local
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
  name: local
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
  name: local
spec:
  kubernetesVersions: [v1.33.4, v1.34.3]
  infrastructure:
    templateRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1, kind: LocalClusterTemplate, name: local}
  controlPlane:
    templateRef: {apiVersion: controlplane.cluster.x-k8s.io/v1beta2, kind: KubeadmControlPlaneTemplate, name: local}
    machineInfrastructure:
      templateRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1, kind: LocalMachineTemplate, name: local}
    healthCheck:
      checks:
        unhealthyNodeConditions:
        - {type: Ready, status: Unknown, timeoutSeconds: 300}
  workers:
    machineDeployments:
    - class: worker
      bootstrap:
        templateRef: {apiVersion: bootstrap.cluster.x-k8s.io/v1beta2, kind: KubeadmConfigTemplate, name: local}
      infrastructure:
        templateRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1, kind: LocalMachineTemplate, name: local}
      healthCheck:
        checks:
          unhealthyNodeConditions:
          - {type: Ready, status: Unknown, timeoutSeconds: 300}
    machinePools:
    - class: worker
      bootstrap:
        templateRef: {apiVersion: bootstrap.cluster.x-k8s.io/v1beta2, kind: KubeadmConfigTemplate, name: local}
      infrastructure:
        templateRef: {apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1, kind: LocalMachinePoolTemplate, name: local}
  variables:
  - name: zones
    required: true
    schema:
      openAPIV3Schema:
        description: The cluster's failure domains.
        type: array
        maxItems: 10
        items: {type: string, maxLength: 63}
        default: [zone-a, zone-b, zone-c]
        x-kubernetes-validations:
        - {rule: "self.all(zone, zone.startsWith('zone-'))", message: each must start with zone-}
  - name: tier
    required: false
    schema:
      openAPIV3Schema:
        description: The value of the workers' label `tier`.
        type: string
        pattern: ^[a-z]+$
  patches:
  - name: zones
    definitions:
    - selector:
        apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
        kind: LocalClusterTemplate
        matchResources: {infrastructureCluster: true}
      jsonPatches:
      - op: add
        path: /spec/template/spec/failureDomains
        valueFrom:
          template: |
            {{- range .zones }}
            - {name: {{ quote . }}, controlPlane: true}
            {{- end }}
  - name: tier
    enabledIf: "{{ if .tier }}true{{ end }}"
    definitions:
    - selector:
        apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
        kind: KubeadmConfigTemplate
        matchResources:
          machineDeploymentClass: {names: [worker]}
          machinePoolClass: {names: [worker]}
      jsonPatches:
      - op: add
        path: /spec/template/spec/joinConfiguration/nodeRegistration/kubeletExtraArgs/-
        valueFrom:
          template: "{name: node-labels, value: tier={{ .tier }}}"
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: classy
spec:
  topology:
    classRef: {name: local}
    version: v1.33.4
    controlPlane: {replicas: 1}
    variables:
    - {name: tier, value: web}
    workers:
      machineDeployments:
      - {class: worker, name: web, replicas: 2}
      machinePools:
      - class: worker
        name: batch
        replicas: 1
        variables:
          overrides:
          - {name: tier, value: batch}
