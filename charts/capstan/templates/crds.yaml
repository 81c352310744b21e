{{- /* They are templates because Helm never upgrades a chart's crds/ folder. Their annotations keep them from deletion. */}}
{{- if .Values.crds.install }}
{{- $leftOut := include "capstan.leftOut" . | fromJsonArray }}
{{- range $path, $_ := $.Files.Glob "files/crds/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- if not (has (trimSuffix "template" $crd.spec.names.singular) $leftOut) }}
{{- if $crd.spec.conversion }}
{{- $_ := set $crd.spec.conversion.webhook.clientConfig.service "namespace" $.Release.Namespace }}
{{- $_ := set $crd.spec.conversion.webhook.clientConfig.service "port" $.Values.webhooks.servicePort }}
{{- if eq (include "capstan.issuer" $) "cert-manager" }}
{{- $_ := set $crd.metadata.annotations "cert-manager.io/inject-ca-from" (printf "%s/capi-serving-cert" $.Release.Namespace) }}
{{- end }}
{{- /* `helm upgrade --reuse-values` can leave oldVersions unset, which must not remove them. */}}
{{- if not (and $.Values.webhooks.enabled (dig "oldVersions" true $.Values.crds)) }}
{{- /* Without webhooks, nothing would convert the old versions. The idle webhook stays: Helm could not remove a caBundle that it holds. */}}
{{- $_ := set $crd.spec "versions" (list (first $crd.spec.versions)) }}
{{- $_ := unset $crd.metadata.labels "cluster.x-k8s.io/v1beta1" }}
{{- end }}
{{- end }}
---
{{ toJson $crd }}
{{- end }}
{{- else }}
{{- fail "files/crds is empty: it is a symbolic link, so use the chart in a full checkout or from `helm package`" }}
{{- end }}
{{- end }}
