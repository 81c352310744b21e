{{- $issuer := include "capstan.issuer" . }}
{{- $controllers := list "*" }}
{{- range include "capstan.leftOut" . | fromJsonArray }}{{ $controllers = append $controllers (print "-" .) }}{{ end }}
{{- include "capstan.checkSplit" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: capi-controller-manager
  {{- include "capstan.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  # Writes to clusters are refused while no replica serves the webhooks.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "capstan.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "capstan.selector" . | fromYaml) (include "capstan.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: capi-manager
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: manager
          image: {{ include "capstan.image" . | toJson }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - run
            - --leader-elect
            - {{ printf "--core-lease=%s" .Values.leaderElection.coreLease | toJson }}
            - {{ printf "--kubeadm-bootstrap-lease=%s" .Values.leaderElection.kubeadmBootstrapLease | toJson }}
            - {{ printf "--kubeadm-control-plane-lease=%s" .Values.leaderElection.kubeadmControlPlaneLease | toJson }}
            - {{ printf "--controllers=%s" (join "," $controllers) | toJson }}
            - --health-addr=:9440
            - --diagnostics-address=:8443
            - --webhook-port={{ ternary 9443 0 .Values.webhooks.enabled }}
            {{- if eq $issuer "cert-manager" }}
            - --webhook-cert-dir=/var/run/secrets/capstan/webhook
            {{- end }}
            {{- /* Of several releases, only one has the webhooks. */}}
            {{- if .Values.webhooks.enabled }}
            - --clusterctl-inventory
            {{- end }}
            {{- if .Values.metrics.insecure }}
            - --insecure-diagnostics
            {{- end }}
            {{- with .Values.watchNamespace }}
            - {{ printf "--namespace=%s" . | toJson }}
            {{- end }}
            {{- with .Values.watchFilter }}
            - {{ printf "--watch-filter=%s" . | toJson }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ toJson . }}
            {{- end }}
          {{- with .Values.extraEnv }}
          env: {{ toJson . }}
          {{- end }}
          ports:
            - {name: healthz, containerPort: 9440}
            - {name: metrics, containerPort: 8443}
            {{- if .Values.webhooks.enabled }}
            - {name: webhook-server, containerPort: 9443}
            {{- end }}
          readinessProbe:
            httpGet: {path: /readyz, port: healthz}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: healthz}
            timeoutSeconds: 3
          # The API server goes on sending reviews for a moment after a Pod starts to terminate.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          {{- with .Values.resources }}
          resources: {{ toJson . }}
          {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- if eq $issuer "cert-manager" }}
          volumeMounts:
            - {name: cert, mountPath: /var/run/secrets/capstan/webhook, readOnly: true}
      volumes:
        - name: cert
          secret: {secretName: capi-webhook-service-cert}
          {{- end }}
      {{- range $field := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- if not .Values.topologySpreadConstraints }}
      # A preference, so that a management cluster with one Node works.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "capstan.selector" . | nindent 14 }}
      {{- end }}
{{- if .Values.podDisruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: capi-controller-manager
  {{- include "capstan.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "capstan.selector" . | nindent 6 }}
{{- end }}
