{{- if .Values.networkPolicy.enabled }}
{{- /* Egress stays open: workload clusters can be anywhere. */}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: capi-controller-manager
  {{- include "capstan.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {cluster.x-k8s.io/provider: cluster-api}
    matchExpressions:
      - {key: control-plane, operator: In, values: [controller-manager, shard]}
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
