{{- /* They are templates because Helm never upgrades a chart's crds/ folder. Their annotations keep them from deletion. */}}
{{- if .Values.crds.install }}
{{- $leftOut := include "capstan.leftOut" . | fromJsonArray }}
{{- range $path, $_ := $.Files.Glob "files/crds/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- if not (has (trimSuffix "template" $crd.spec.names.singular) $leftOut) }}
{{- if and $crd.spec.conversion $.Values.webhooks.enabled }}
{{- $_ := set $crd.spec.conversion.webhook.clientConfig.service "namespace" $.Release.Namespace }}
{{- $_ := set $crd.spec.conversion.webhook.clientConfig.service "port" $.Values.webhooks.servicePort }}
{{- if $.Values.webhooks.certManager.enabled }}
{{- $_ := set $crd.metadata.annotations "cert-manager.io/inject-ca-from" (printf "%s/capi-serving-cert" $.Release.Namespace) }}
{{- end }}
{{- else if $crd.spec.conversion }}
{{- /* Nothing would convert the old versions, which follow the current one. */}}
{{- $_ := set $crd.spec "versions" (list (first $crd.spec.versions)) }}
{{- $_ := unset $crd.spec "conversion" }}
{{- $_ := unset $crd.metadata.labels "cluster.x-k8s.io/v1beta1" }}
{{- end }}
---
{{ toJson $crd }}
{{- end }}
{{- else }}
{{- fail "files/crds is empty: it is a symbolic link, so use the chart in a full checkout or from `helm package`" }}
{{- end }}
{{- end }}
