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
{{- $groups := list "cluster.x-k8s.io" }}
{{- if .Values.controlPlane.enabled }}{{ $groups = append $groups "controlplane.cluster.x-k8s.io" }}{{ end }}
{{- if .Values.kubeadmBootstrap.enabled }}{{ $groups = append $groups "bootstrap.cluster.x-k8s.io" }}{{ end }}
{{- toJson $groups }}
{{- end }}
