{{/* Upstream's, because a Deployment's selector can never change. */}}
{{- define "capstan.selector" -}}
cluster.x-k8s.io/provider: cluster-api
control-plane: controller-manager
{{- end }}

{{/* The Pods of all shards. They serve no webhooks, so the selector above must not match them. */}}
{{- define "capstan.shardSelector" -}}
cluster.x-k8s.io/provider: cluster-api
control-plane: shard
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

{{/* The controllers that are switched off, as a JSON list. Each is named after its kind. */}}
{{- define "capstan.leftOut" -}}
{{- $names := list }}
{{- if not .Values.controlPlane.enabled }}{{ $names = append $names "controlplane" }}{{ end }}
{{- if not .Values.kubeadmControlPlane.enabled }}{{ $names = append $names "kubeadmcontrolplane" }}{{ end }}
{{- if not .Values.kubeadmBootstrap.enabled }}{{ $names = append $names "kubeadmconfig" }}{{ end }}
{{- toJson $names }}
{{- end }}

{{/* The Leases that this release holds, as a JSON list. */}}
{{- define "capstan.leases" -}}
{{- $given := .Values.leaderElection }}
{{- $leases := list $given.coreLease }}
{{- if .Values.kubeadmBootstrap.enabled }}{{ $leases = append $leases $given.kubeadmBootstrapLease }}{{ end }}
{{- if .Values.kubeadmControlPlane.enabled }}{{ $leases = append $leases $given.kubeadmControlPlaneLease }}{{ end }}
{{- toJson $leases }}
{{- end }}

{{/* A release with neither CRDs nor webhooks runs beside another. It needs both a part of the fleet and its own Leases. */}}
{{- define "capstan.checkSplit" -}}
{{- if not (or .Values.crds.install .Values.webhooks.enabled) }}
{{- $defaults := list
  "capi-system/controller-leader-election-capi"
  "capi-kubeadm-bootstrap-system/kubeadm-bootstrap-manager-leader-election-capi"
  "capi-kubeadm-control-plane-system/kubeadm-control-plane-manager-leader-election-capi"
}}
{{- $isShared := list }}
{{- range include "capstan.leases" . | fromJsonArray }}{{ $isShared = append $isShared (has . $defaults) }}{{ end }}
{{- if not (or .Values.watchNamespace .Values.watchFilter) }}
{{- if has false $isShared }}
{{- fail "with Leases of its own, this release would manage the whole fleet beside the first one: set watchNamespace or watchFilter" }}
{{- end }}
{{- else if and (has true $isShared) (ne .Release.Namespace "capi-system") }}
{{- fail "this release would wait for the first one's Lease: set leaderElection.coreLease, kubeadmBootstrapLease and kubeadmControlPlaneLease to NAMESPACE/NAME in its own namespace" }}
{{- end }}
{{- end }}
{{- end }}

{{- define "capstan.checkShards" -}}
{{- if and .Values.shards .Values.watchNamespace }}
{{- fail "shards select their namespaces from all of them: unset watchNamespace" }}
{{- end }}
{{- $names := list }}
{{- range .Values.shards }}
{{- if has .name $names }}{{ fail (printf "two shards have the name %s" .name) }}{{ end }}
{{- $names = append $names .name }}
{{- end }}
{{- end }}
