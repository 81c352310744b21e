{{- range .Files.Get "files/protection.yaml" | fromYamlArray }}
{{- /* A namespace has one release at most, so this keeps releases apart. */}}
{{- $name := printf "capstan-%s-protected-%s" $.Release.Namespace .name }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name | quote }}
  labels:
    {{- include "capstan.labels" $ | nindent 4 }}
spec: {{ toJson .spec }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name | quote }}
  labels:
    {{- include "capstan.labels" $ | nindent 4 }}
spec:
  policyName: {{ $name | quote }}
  validationActions: [Deny]
  paramRef:
    parameterNotFoundAction: Allow
    selector: {{ toJson .selector }}
{{- end }}
