{{- /* They are templates because Helm never upgrades a chart's crds/ folder. Their annotations keep them from deletion. */}}
{{- if .Values.crds.install }}
{{- range $group := include "capstan.groups" . | fromJsonArray }}
{{- /* A file is named PLURAL.GROUP.yaml. */}}
{{- range $path, $_ := $.Files.Glob (printf "files/crds/*.%s.yaml" $group) }}
{{- if eq (splitn "." 2 (base $path))._1 (printf "%s.yaml" $group) }}
---
{{ $.Files.Get $path }}
{{- end }}
{{- else }}
{{- fail "files/crds is empty: it is a symbolic link, so use the chart in a full checkout or from `helm package`" }}
{{- end }}
{{- end }}
{{- end }}
