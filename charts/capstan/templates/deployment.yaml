{{- $controllers := list "*" }}
{{- range include "capstan.leftOut" . | fromJsonArray }}{{ $controllers = append $controllers (print "-" .) }}{{ end }}
{{- include "capstan.checkSplit" . }}
{{- include "capstan.checkShards" . }}
{{- /* The first Deployment is the manager. If there are shards, it is their coordinator. */}}
{{- range $shard := prepend (.Values.shards | default list) dict }}
{{- with $ }}
{{- $name := "capi-controller-manager" }}
{{- $selector := include "capstan.selector" . | fromYaml }}
{{- $hasWebhooks := .Values.webhooks.enabled }}
{{- $issuer := include "capstan.issuer" . }}
{{- $knownShards := .Values.shards }}
{{- if $shard }}
{{- $name = print "capstan-shard-" $shard.name }}
{{- $selector = set (include "capstan.shardSelector" . | fromYaml) "capstan.cluster.x-k8s.io/shard" $shard.name }}
{{- $hasWebhooks = false }}
{{- $issuer = "" }}
{{- $knownShards = list $shard }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  {{- include "capstan.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  # Writes to clusters are refused while no replica serves the webhooks.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge dict $selector (include "capstan.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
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
            - --webhook-port={{ ternary 9443 0 $hasWebhooks }}
            {{- if eq $issuer "cert-manager" }}
            - --webhook-cert-dir=/var/run/secrets/capstan/webhook
            {{- end }}
            {{- /* Of several releases, only one has the webhooks. */}}
            {{- if $hasWebhooks }}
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
            {{- range $knownShards }}
            - {{ printf "--shard-selector=%s:%s" .name .namespaceSelector | toJson }}
            {{- end }}
            {{- with $shard }}
            - --shard={{ .name }}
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
            {{- if $hasWebhooks }}
            - {name: webhook-server, containerPort: 9443}
            {{- end }}
          readinessProbe:
            httpGet: {path: /readyz, port: healthz}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: healthz}
            timeoutSeconds: 3
          {{- if not $shard }}
          # The API server goes on sending reviews for a moment after a Pod starts to terminate.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          {{- end }}
          {{- with $shard.resources | default .Values.resources }}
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
              {{- toYaml $selector | nindent 14 }}
      {{- end }}
{{- if .Values.podDisruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  {{- include "capstan.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
