{{- $name := include "tokenwire.name" . }}
{{- $gateway := .Values.gateway }}
{{- $training := .Values.training | default dict }}
{{- $teams := .Values.teams | default dict }}
{{- $teamsSecret := $teams.existingSecret | default (ternary (print $name "-teams") "" (not (empty $teams.definitions))) }}
{{- $keysSecret := .Values.auth.existingSecret | default $name }}
{{- $mountsKeys := .Values.auth.reload }}
{{- if and $mountsKeys (include "tokenwire.hasOption" (list . "api-key-file")) }}
{{- fail "auth.reload gives the gateways their --api-key-file. Remove the one in gateway.args or gateway.env." }}
{{- end }}
{{- $models := include "tokenwire.models" . | fromJsonArray }}
{{- $hasEngines := false }}
{{- $upstreams := list }}
{{- $startupMinutes := 0 }}
{{- range $models }}
{{- $startupMinutes = max $startupMinutes .engine.startupMinutes }}
{{- if eq .engine.kind "none" }}
{{- $upstreams = concat $upstreams .engine.upstreams }}
{{- else }}
{{- $hasEngines = true }}
{{- $upstreams = append $upstreams (printf "dns+http://%s.%s.svc:8000" .objects $.Release.Namespace) }}
{{- end }}
{{- end }}
{{- /* So that a list in another order restarts no gateway. */}}
{{- if .Values.models }}{{ $upstreams = sortAlpha $upstreams | uniq }}{{ end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "tokenwire.labels" (list . "gateway") | nindent 4 }}
spec:
  {{- if not $gateway.autoscaling.enabled }}
  replicas: {{ $gateway.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  # A gateway is not ready before an engine is.
  progressDeadlineSeconds: {{ mul (add $startupMinutes 5) 60 }}
  selector:
    matchLabels: {{- include "tokenwire.selector" (list . "gateway") | nindent 6 }}
  template:
    metadata:
      labels: {{ include "tokenwire.podLabels" (list $gateway (include "tokenwire.labels" (list . "gateway"))) }}
      # A gateway reads a model's files and settings once, so a change to them needs new gateways.
      {{- $loaded := list }}
      {{- range $models }}{{ $loaded = append $loaded .model }}{{ end }}
      {{- $annotations := dict "tokenwire/model" (sortAlpha $loaded | join ",") }}
      {{- if .Values.models }}{{ $_ := set $annotations "checksum/models" (include "tokenwire.modelsFile" . | sha256sum) }}{{ end }}
      annotations: {{ merge $annotations (include "tokenwire.texts" $gateway.podAnnotations | fromJson) | toJson }}
    spec:
      {{- include "tokenwire.pod" (list . $gateway $name) | nindent 6 }}
      {{- include "tokenwire.gracePeriod" . | nindent 6 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "tokenwire.selector" (list . "gateway") | nindent 14 }}
      containers:
        - name: gateway
          image: {{ $gateway.image | quote }}
          command: [tokenwire, serve]
          args: {{ include "tokenwire.args" $gateway.args }}
          {{- include "tokenwire.optional" (list "envFrom" $gateway.envFrom) | nindent 10 }}
          env:
            - { name: TOKENWIRE_HOST, value: "::" }
            - { name: TOKENWIRE_PORT, value: "8080" }
            - { name: TOKENWIRE_METRICS_PORT, value: "9090" }
            - { name: TOKENWIRE_DRAIN_TIMEOUT, value: {{ .Values.shutdown.drainSeconds | quote }} }
            {{- if $mountsKeys }}
            - { name: TOKENWIRE_API_KEY_FILE, value: /etc/tokenwire/keys/api-key }
            {{- else }}
            {{- include "tokenwire.fromSecret" (list "TOKENWIRE_API_KEY" $keysSecret "api-key") | nindent 12 }}
            {{- end }}
            {{- if $teamsSecret }}
            - { name: TOKENWIRE_TEAMS, value: /etc/tokenwire/teams/teams.toml }
            {{- end }}
            {{- if $training.enabled }}
            {{- include "tokenwire.fromSecret" (list "TOKENWIRE_ADMIN_KEY" ($training.existingSecret | default $name) "admin-key") | nindent 12 }}
            {{- end }}
            {{- if or $hasEngines .Values.auth.existingEngineSecret }}
            {{- include "tokenwire.fromSecret" (list "TOKENWIRE_UPSTREAM_API_KEY" (include "tokenwire.engineSecret" .) "engine-key") | nindent 12 }}
            {{- end }}
            {{- if .Values.models }}
            - { name: TOKENWIRE_MODELS, value: /etc/tokenwire/models/models.toml }
            {{- else }}
            {{- if $hasEngines }}
            - { name: TOKENWIRE_MODEL, value: {{ include "tokenwire.literal" .Values.model | toJson }} }
            {{- end }}
            {{- with .Values.revision }}
            - { name: TOKENWIRE_REVISION, value: {{ include "tokenwire.literal" . | toJson }} }
            {{- end }}
            {{- if .Values.trustRemoteCode }}
            - { name: TOKENWIRE_TRUST_REMOTE_CODE, value: "true" }
            {{- end }}
            {{- end }}
            - { name: TOKENWIRE_UPSTREAM, value: {{ join "," $upstreams | toJson }} }
            - { name: TOKENWIRE_PEERS, value: "dns+http://{{ $name }}-peers.{{ .Release.Namespace }}.svc:8080" }
            - name: TOKENWIRE_REPLICA_ADDRESS
              valueFrom:
                fieldRef: { fieldPath: status.podIP }
            {{- if .Values.conversations.existingSecret }}
            {{- include "tokenwire.fromSecret" (list "TOKENWIRE_STORE" .Values.conversations.existingSecret "url") | nindent 12 }}
            {{- else if .Values.conversations.store }}
            - { name: TOKENWIRE_STORE, value: {{ toJson .Values.conversations.store }} }
            {{- else if include "tokenwire.runsValkey" . }}
            - { name: TOKENWIRE_STORE, value: "redis://{{ $name }}-valkey.{{ .Release.Namespace }}.svc:6379" }
            {{- include "tokenwire.valkeyPassword" (list . "TOKENWIRE_STORE_PASSWORD") | nindent 12 }}
            {{- else if include "tokenwire.needsStore" . }}
            - { name: TOKENWIRE_STORE, value: none }
            {{- end }}
            {{- include "tokenwire.hubToken" . | nindent 12 }}
            {{- include "tokenwire.env" $gateway.env | nindent 12 }}
          ports:
            - { name: http, containerPort: 8080 }
            - { name: metrics, containerPort: 9090 }
          startupProbe:
            httpGet: { path: /health/live, port: http }
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /health/live, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          {{- include "tokenwire.preStop" . | nindent 10 }}
          resources: {{ toJson $gateway.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            {{- /* Whole folders: Kubernetes never updates a file that is mounted by subPath. */}}
            {{- if $mountsKeys }}
            - { name: tokenwire-keys, mountPath: /etc/tokenwire/keys, readOnly: true }
            {{- end }}
            {{- if $teamsSecret }}
            - { name: tokenwire-teams, mountPath: /etc/tokenwire/teams, readOnly: true }
            {{- end }}
            {{- if .Values.models }}
            - { name: tokenwire-models, mountPath: /etc/tokenwire/models, readOnly: true }
            {{- end }}
            {{- with $gateway.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: tmp
          emptyDir: { sizeLimit: 1Gi }
        {{- if $mountsKeys }}
        - name: tokenwire-keys
          secret:
            secretName: {{ quote $keysSecret }}
            items: [{ key: api-key, path: api-key }]
        {{- end }}
        {{- with $teamsSecret }}
        - name: tokenwire-teams
          secret:
            secretName: {{ quote . }}
            items: [{ key: teams.toml, path: teams.toml }]
        {{- end }}
        {{- if .Values.models }}
        - name: tokenwire-models
          configMap: { name: {{ $name }}-models }
        {{- end }}
        {{- with $gateway.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "tokenwire.labels" (list . "gateway") | nindent 4 }}
  {{- include "tokenwire.annotations" .Values.service | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  {{- include "tokenwire.optional" (list "ipFamilyPolicy" .Values.service.ipFamilyPolicy) | nindent 2 }}
  selector: {{- include "tokenwire.selector" (list . "gateway") | nindent 4 }}
  ports:
    - { name: http, port: {{ .Values.service.port }}, targetPort: http }
---
# How a replica finds the one that holds a resumable stream, which may be draining.
# Prometheus finds the replicas here too, and with both IP families could count each one twice.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-peers
  labels: {{- include "tokenwire.labels" (list . "peers") | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "tokenwire.selector" (list . "gateway") | nindent 4 }}
  ports:
    - { name: http, port: 8080 }
    - { name: metrics, port: 9090 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- include "tokenwire.labels" (list . "gateway") | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "tokenwire.selector" (list . "gateway") | nindent 6 }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "tokenwire.labels" (list . "gateway") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "tokenwire.selector" (list . "gateway") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Any port but the one for metrics, so that an injected sidecar keeps its own.
    - ports: [{ port: 1, endPort: 9089 }, { port: 9091, endPort: 65535 }]
    {{- with include "tokenwire.metricsReaders" . | fromJsonArray }}
    - ports: [{ port: 9090 }]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
{{- if $gateway.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels: {{- include "tokenwire.labels" (list . "gateway") | nindent 4 }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ $name }} }
  minReplicas: {{ $gateway.replicas }}
  maxReplicas: {{ $gateway.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: {{ $gateway.autoscaling.cpuPercent }} }
{{- end }}
