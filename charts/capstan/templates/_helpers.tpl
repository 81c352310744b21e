{{/* Upstream's, because a Deployment's selector can never change. */}}
{{- define "capstan.selector" -}}
cluster.x-k8s.io/provider: cluster-api
control-plane: controller-manager
{{- end }}

{{- define "capstan.labels" -}}
app.kubernetes.io/name: capstan
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
cluster.x-k8s.io/provider: cluster-api
{{- end }}

{{/* The namespace and labels of an object in the release's namespace. */}}
{{- define "capstan.metadata" -}}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "capstan.labels" . | nindent 2 }}
{{- end }}

{{- define "capstan.image" -}}
{{- $repository := required "set image.repository: no image is published, and `make image` builds one" .Values.image.repository }}
{{- if .Values.image.digest }}
{{- printf "%s@%s" $repository .Values.image.digest }}
{{- else }}
{{- printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) }}
{{- end }}
{{- end }}

{{/* Who issues the serving certificate: "capstan", "cert-manager", or nobody. */}}
{{- define "capstan.issuer" -}}
{{- if .Values.webhooks.enabled }}{{ ternary "cert-manager" "capstan" .Values.webhooks.certManager.enabled }}{{ end }}
{{- end }}

{{/* The API groups whose CRDs and webhooks this release has, as a JSON list. */}}
{{- define "capstan.groups" -}}
{{- $groups := list "cluster.x-k8s.io" "addons.cluster.x-k8s.io" "ipam.cluster.x-k8s.io" "runtime.cluster.x-k8s.io" }}
{{- if .Values.controlPlane.enabled }}{{ $groups = append $groups "controlplane.cluster.x-k8s.io" }}{{ end }}
{{- if .Values.kubeadmBootstrap.enabled }}{{ $groups = append $groups "bootstrap.cluster.x-k8s.io" }}{{ end }}
{{- toJson $groups }}
{{- end }}

{{/* A release with neither CRDs nor webhooks runs beside another. It needs both a part of the fleet and its own Leases. */}}
{{- define "capstan.checkSplit" -}}
{{- if not (or .Values.crds.install .Values.webhooks.enabled) }}
{{- $leases := .Values.leaderElection }}
{{- $isShared := list (eq $leases.coreLease "capi-system/controller-leader-election-capi") }}
{{- if .Values.kubeadmBootstrap.enabled }}
{{- $isShared = append $isShared (eq $leases.kubeadmBootstrapLease "capi-kubeadm-bootstrap-system/kubeadm-bootstrap-manager-leader-election-capi") }}
{{- end }}
{{- if not (or .Values.watchNamespace .Values.watchFilter) }}
{{- if has false $isShared }}
{{- fail "with Leases of its own, this release would manage the whole fleet beside the first one: set watchNamespace or watchFilter" }}
{{- end }}
{{- else if and (has true $isShared) (ne .Release.Namespace "capi-system") }}
{{- fail "this release would wait for the first one's Lease: set leaderElection.coreLease and leaderElection.kubeadmBootstrapLease to NAMESPACE/NAME in its own namespace" }}
{{- end }}
{{- end }}
{{- end }}
