{{- $rules := .Files.Get "files/rules.yaml" | fromYaml }}
{{- $issuesItself := eq (include "capstan.issuer" .) "capstan" }}

{{- $leases := include "capstan.leases" . | fromJsonArray }}
{{- range $rule := $rules.leases }}
{{- range $leases }}
{{- $name := ternary (dir .) (base .) (has "namespaces" $rule.resources) }}
{{- $_ := set $rule "resourceNames" (append $rule.resourceNames $name | uniq) }}
{{- end }}
{{- end }}

{{- $system := concat $rules.definitions $rules.leases }}
{{- if .Values.webhooks.enabled }}{{ $system = concat $system $rules.inventory $rules.guard }}{{ end }}
{{- if not .Values.metrics.insecure }}{{ $system = concat $system $rules.metrics }}{{ end }}
{{- if not .Values.watchNamespace }}{{ $system = concat $system $rules.migration }}{{ end }}
{{- if $issuesItself }}{{ $system = concat $system $rules.injection }}{{ end }}

{{- /* `where` is the namespace in which a role is granted; without it, all. */}}
{{- $providers := dict "clusterRoleSelectors" (list
  (dict "matchLabels" (dict "cluster.x-k8s.io/aggregate-to-manager" "true"))
  (dict "matchLabels" (dict "kubeadm.controlplane.cluster.x-k8s.io/aggregate-to-manager" "true"))
) }}
{{- $roles := list
  (dict "name" "system" "field" "rules" "content" $system)
  (dict "name" "fleet" "field" "rules" "content" $rules.fleet "where" .Values.watchNamespace)
  (dict "name" "providers" "field" "aggregationRule" "content" $providers "where" .Values.watchNamespace)
}}
{{- if $issuesItself }}
{{- $roles = append $roles (dict "name" "certificate" "field" "rules" "content" $rules.certificate "where" .Release.Namespace) }}
{{- end }}
{{- if .Values.shards }}
{{- $roles = append $roles (dict "name" "shards" "field" "rules" "content" $rules.shards "where" .Release.Namespace) }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: capi-manager
  {{- include "capstan.metadata" . | nindent 2 }}
{{- range $roles }}
{{- /* A namespace has one release at most, so this keeps releases apart. */}}
{{- $name := printf "capstan:%s:%s" $.Release.Namespace .name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name | quote }}
  labels:
    {{- include "capstan.labels" $ | nindent 4 }}
{{ .field }}:
  {{- toYaml .content | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if not .where }}Cluster{{ end }}RoleBinding
metadata:
  name: {{ $name | quote }}
  {{- with .where }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "capstan.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name | quote }}}
subjects:
  - {kind: ServiceAccount, name: capi-manager, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
