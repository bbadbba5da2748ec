{{- $name := include "tokenwire.name" . }}
{{- $gateway := .Values.gateway }}
{{- $hasEngines := ne .Values.engine.kind "none" }}
{{- $training := .Values.training | default dict }}
{{- if eq $hasEngines (not (empty .Values.engine.upstreams)) }}
{{- fail "Give engine.upstreams if, and only if, engine.kind is none." }}
{{- end }}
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
  progressDeadlineSeconds: {{ mul (add .Values.engine.startupMinutes 5) 60 }}
  selector:
    matchLabels: {{- include "tokenwire.selector" (list . "gateway") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tokenwire.labels" (list . "gateway") | nindent 8 }}
      # A gateway serves the model that it first found, so a new model needs new gateways.
      annotations: {{ merge (dict "tokenwire/model" .Values.model) $gateway.podAnnotations | toJson }}
    spec:
      {{- include "tokenwire.pod" (list . $gateway) | nindent 6 }}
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
          env:
            - { name: TOKENWIRE_HOST, value: 0.0.0.0 }
            - { name: TOKENWIRE_PORT, value: "8080" }
            - { name: TOKENWIRE_METRICS_PORT, value: "9090" }
            - { name: TOKENWIRE_DRAIN_TIMEOUT, value: {{ .Values.shutdown.drainSeconds | quote }} }
            {{- include "tokenwire.fromSecret" (list "TOKENWIRE_API_KEY" (.Values.auth.existingSecret | default $name) "api-key") | nindent 12 }}
            {{- if $training.enabled }}
            {{- include "tokenwire.fromSecret" (list "TOKENWIRE_ADMIN_KEY" ($training.existingSecret | default $name) "admin-key") | nindent 12 }}
            {{- end }}
            {{- if or $hasEngines .Values.auth.existingEngineSecret }}
            {{- include "tokenwire.fromSecret" (list "TOKENWIRE_UPSTREAM_API_KEY" (include "tokenwire.engineSecret" .) "engine-key") | nindent 12 }}
            {{- end }}
            {{- if $hasEngines }}
            - { name: TOKENWIRE_MODEL, value: {{ .Values.model | quote }} }
            - { name: TOKENWIRE_UPSTREAM, value: "dns+http://{{ $name }}-engines.{{ .Release.Namespace }}.svc:8000" }
            {{- else }}
            - { name: TOKENWIRE_UPSTREAM, value: {{ join "," .Values.engine.upstreams | quote }} }
            {{- end }}
            {{- with .Values.revision }}
            - { name: TOKENWIRE_REVISION, value: {{ quote . }} }
            {{- end }}
            {{- if .Values.trustRemoteCode }}
            - { name: TOKENWIRE_TRUST_REMOTE_CODE, value: "true" }
            {{- end }}
            - { name: TOKENWIRE_PEERS, value: "dns+http://{{ $name }}-peers.{{ .Release.Namespace }}.svc:8080" }
            - name: TOKENWIRE_REPLICA_ADDRESS
              valueFrom:
                fieldRef: { fieldPath: status.podIP }
            {{- if .Values.conversations.existingSecret }}
            {{- include "tokenwire.fromSecret" (list "TOKENWIRE_STORE" .Values.conversations.existingSecret "url") | nindent 12 }}
            {{- else if .Values.conversations.store }}
            - { name: TOKENWIRE_STORE, value: {{ .Values.conversations.store | quote }} }
            {{- else if include "tokenwire.runsValkey" . }}
            - { name: TOKENWIRE_STORE, value: "redis://{{ $name }}-valkey.{{ .Release.Namespace }}.svc:6379" }
            {{- include "tokenwire.valkeyPassword" (list . "TOKENWIRE_STORE_PASSWORD") | nindent 12 }}
            {{- else if include "tokenwire.needsStore" . }}
            - { name: TOKENWIRE_STORE, value: none }
            {{- end }}
            {{- include "tokenwire.hubToken" . | nindent 12 }}
            {{- with $gateway.env }}{{ toYaml . | nindent 12 }}{{ end }}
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
      volumes:
        - name: tmp
          emptyDir: { sizeLimit: 1Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "tokenwire.labels" (list . "gateway") | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "tokenwire.selector" (list . "gateway") | nindent 4 }}
  ports:
    - { name: http, port: {{ .Values.service.port }}, targetPort: http }
---
# How a replica finds the one that holds a resumable stream, which may be draining.
# Prometheus finds the replicas here too.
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
    {{- $readers := .Values.networkPolicy.metricsFrom | default list }}
    {{- if and (not $readers) .Values.monitoring.serviceMonitor }}
    {{- $readers = list (dict "namespaceSelector" dict) }}
    {{- end }}
    {{- with concat $readers .Values.networkPolicy.alsoAllow }}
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
