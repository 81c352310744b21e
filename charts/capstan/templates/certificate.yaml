{{- if eq (include "capstan.issuer" .) "cert-manager" }}
{{- $issuer := .Values.webhooks.certManager.issuerRef }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: capi-serving-cert
  {{- include "capstan.metadata" . | nindent 2 }}
spec:
  secretName: capi-webhook-service-cert
  dnsNames: [{{ printf "capi-webhook-service.%s.svc" .Release.Namespace | quote }}]
  issuerRef: {{ $issuer | default (dict "kind" "Issuer" "name" "capi-selfsigned-issuer") | toJson }}
{{- if not $issuer }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: capi-selfsigned-issuer
  {{- include "capstan.metadata" . | nindent 2 }}
spec:
  selfSigned: {}
{{- end }}
{{- end }}
