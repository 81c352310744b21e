{{- $labels := include "capstan.labels" . | fromYaml }}
{{- $services := dict "capi-controller-manager-metrics-service" "capstan.selector" }}
{{- if .Values.shards }}{{ $_ := set $services "capstan-shards-metrics-service" "capstan.shardSelector" }}{{ end }}
{{- range $name, $selector := $services }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- toYaml $labels | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  selector:
    {{- include $selector $ | nindent 4 }}
  ports:
    - {name: metrics, port: 8443, targetPort: metrics}
{{- end }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: capstan
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge dict (.Values.serviceMonitor.labels | default dict) $labels | toJson }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: capstan
      app.kubernetes.io/component: metrics
  endpoints:
    - port: metrics
      # A cluster's series carry the cluster's namespace, not the manager's.
      honorLabels: true
      {{- if not .Values.metrics.insecure }}
      scheme: https
      bearerTokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token
      # Each replica signs its own certificate for this port.
      tlsConfig: {insecureSkipVerify: true}
      {{- end }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: capstan
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge dict (.Values.prometheusRule.labels | default dict) $labels | toJson }}
spec:
  {{- $alerts := .Files.Get "files/alerts.yaml" | fromYaml }}
  {{- if not $alerts.groups }}
  {{- fail "files/alerts.yaml has no rules: it is a symbolic link, so use the chart in a full checkout or from `helm package`" }}
  {{- end }}
  {{- toYaml $alerts | nindent 2 }}
{{- end }}
