{{- if .Values.webhooks.enabled }}
{{- $leftOut := include "capstan.leftOut" . | fromJsonArray }}
{{- $routine := .Files.Get "files/routine-updates.yaml" | replace "$NAMESPACE" .Release.Namespace | fromYaml }}
{{- $mutated := list
  "cluster.x-k8s.io/v1beta2/cluster"
  "cluster.x-k8s.io/v1beta2/machine"
  "cluster.x-k8s.io/v1beta2/machinedeployment"
  "cluster.x-k8s.io/v1beta2/machineset"
  "cluster.x-k8s.io/v1beta2/machinepool"
  "cluster.x-k8s.io/v1beta2/machinehealthcheck"
  "addons.cluster.x-k8s.io/v1beta2/clusterresourceset"
  "runtime.cluster.x-k8s.io/v1beta2/extensionconfig"
  "controlplane.cluster.x-k8s.io/v1alpha1/controlplane"
  "controlplane.cluster.x-k8s.io/v1beta2/kubeadmcontrolplane"
}}
{{- $validated := concat $mutated (list
  "cluster.x-k8s.io/v1beta2/clusterclass"
  "cluster.x-k8s.io/v1beta2/machinedrainrule"
  "addons.cluster.x-k8s.io/v1beta2/clusterresourcesetbinding"
  "ipam.cluster.x-k8s.io/v1beta2/ipaddress"
  "ipam.cluster.x-k8s.io/v1beta2/ipaddressclaim"
  "controlplane.cluster.x-k8s.io/v1alpha1/controlplanetemplate"
  "controlplane.cluster.x-k8s.io/v1beta2/kubeadmcontrolplanetemplate"
  "bootstrap.cluster.x-k8s.io/v1beta2/kubeadmconfig"
  "bootstrap.cluster.x-k8s.io/v1beta2/kubeadmconfigtemplate"
  "capstan.cluster.x-k8s.io/v1alpha1/etcdsnapshotpolicy"
  "capstan.cluster.x-k8s.io/v1alpha1/fleetpolicy"
  "capstan.cluster.x-k8s.io/v1alpha1/rolloutplan"
) }}
apiVersion: v1
kind: Service
metadata:
  name: capi-webhook-service
  {{- include "capstan.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "capstan.selector" . | nindent 4 }}
  ports:
    - port: {{ .Values.webhooks.servicePort }}
      targetPort: webhook-server
{{- range $set := list
  (dict "type" "mutating" "prefix" "default" "verb" "mutate" "kinds" $mutated "scaled" list)
  (dict "type" "validating" "prefix" "validation" "verb" "validate" "kinds" $validated "scaled" (list "machinedeployment" "machineset" "kubeadmcontrolplane"))
}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: {{ title $set.type }}WebhookConfiguration
metadata:
  name: capi-{{ $set.type }}-webhook-configuration
  labels:
    {{- include "capstan.labels" $ | nindent 4 }}
  {{- if $.Values.webhooks.certManager.enabled }}
  annotations:
    cert-manager.io/inject-ca-from: {{ printf "%s/capi-serving-cert" $.Release.Namespace | quote }}
  {{- end }}
webhooks:
  {{- range $set.kinds }}
  {{- $group := dir (dir .) }}
  {{- $version := base (dir .) }}
  {{- $kind := base . }}
  {{- $isClass := eq $kind "clusterclass" }}
  {{- if not (has (trimSuffix "template" $kind) $leftOut) }}
  - name: {{ $set.prefix }}.{{ $kind }}.{{ $group }}
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    matchPolicy: Equivalent
    sideEffects: None
    {{- /* No caBundle, not even an empty one: an upgrade would fight whoever injects it. */}}
    clientConfig:
      service:
        name: capi-webhook-service
        namespace: {{ $.Release.Namespace | quote }}
        port: {{ $.Values.webhooks.servicePort }}
        path: /{{ $set.verb }}-{{ replace "." "-" $group }}-{{ $version }}-{{ $kind }}
    rules:
      - apiGroups: [{{ $group }}]
        apiVersions: [{{ $version }}]
        resources: [{{ $kind | replace "policy" "policie" }}{{ if hasSuffix "s" $kind }}e{{ end }}s{{ if has $kind $set.scaled }}, {{ $kind }}s/scale{{ end }}]
        operations: [CREATE, UPDATE{{ if $isClass }}, DELETE{{ end }}]
    {{- if has $kind $routine.kinds }}
    matchConditions: {{ toJson $routine.matchConditions }}
    {{- end }}
  {{- end }}
  {{- end }}
  {{- if eq $set.type "validating" }}
  {{- $service := dict "name" "capi-webhook-service" "namespace" $.Release.Namespace "port" $.Values.webhooks.servicePort "path" "/guard" }}
  {{- $shared := dict "admissionReviewVersions" (list "v1") "sideEffects" "None" "clientConfig" (dict "service" $service) }}
  {{- range $.Files.Get "files/guard.yaml" | fromYamlArray }}
  - {{ merge . $shared | toJson }}
  {{- end }}
  {{- end }}
{{- end }}
{{- end }}
