{{- if .Values.networkPolicy.enabled }}
{{- /* Egress stays open: workload clusters can be anywhere. */}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: capi-controller-manager
  {{- include "capstan.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "capstan.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: metrics, protocol: TCP}]
      {{- with .Values.networkPolicy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
    {{- if .Values.webhooks.enabled }}
    - ports: [{port: webhook-server, protocol: TCP}]
      {{- with .Values.networkPolicy.webhookFrom }}
      from: {{ toJson . }}
      {{- end }}
    {{- end }}
{{- end }}
