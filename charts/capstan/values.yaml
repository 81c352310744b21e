# docs/reference/values.md describes each value.

image:
  # Required: no image is published. `make image IMG=...` builds one.
  repository: ""
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

crds:
  install: true
  oldVersions: true
controlPlane:
  enabled: true
kubeadmControlPlane:
  enabled: true
kubeadmBootstrap:
  enabled: true

watchNamespace: ""
watchFilter: ""
shards: []
leaderElection:
  coreLease: capi-system/controller-leader-election-capi
  kubeadmBootstrapLease: capi-kubeadm-bootstrap-system/kubeadm-bootstrap-manager-leader-election-capi
  kubeadmControlPlaneLease: capi-kubeadm-control-plane-system/kubeadm-control-plane-manager-leader-election-capi
extraArgs: []
extraEnv: []

webhooks:
  enabled: true
  servicePort: 443
  certManager:
    enabled: false
    issuerRef: {}

replicas: 2
resources:
  requests:
    cpu: 100m
    memory: 128Mi
  limits:
    memory: 1Gi
podLabels: {}
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations:
  - key: node-role.kubernetes.io/control-plane
    effect: NoSchedule
affinity: {}
topologySpreadConstraints: []
podDisruptionBudget:
  enabled: true

metrics:
  insecure: false
serviceMonitor:
  enabled: false
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
networkPolicy:
  enabled: false
  webhookFrom: []
  metricsFrom: []
