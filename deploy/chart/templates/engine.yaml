{{- $training := .Values.training | default dict }}
{{- $policy := .Values.networkPolicy }}
{{- $drain := .Values.shutdown.drainSeconds }}
{{- range $model := include "tokenwire.models" . | fromJsonArray }}
{{- $engine := $model.engine }}
{{- if ne $engine.kind "none" }}
{{- $name := $model.objects }}
{{- $isOurs := eq $engine.kind "tokenwire" }}
{{- if and $training.enabled (not $isOurs) (not $policy.enabled) }}
{{- fail (printf "Stock vLLM's control routes take no key. With training.enabled, set networkPolicy.enabled or %s.kind=tokenwire." $model.path) }}
{{- end }}
{{- $host := include "tokenwire.engineHost" (list $ $model) }}
{{- $args := list (include "tokenwire.literal" $model.model) }}
{{- if or $host $isOurs }}{{ $args = concat $args (list "--host" ($host | default "::")) }}{{ end }}
{{- $args = concat $args (list "--port" 8000) }}
{{- if ne $model.servedName $model.model }}{{ $args = append $args (print "--served-model-name=" (include "tokenwire.literal" $model.servedName)) }}{{ end }}
{{- if $isOurs }}
{{- $args = concat $args (list "--metrics-port" 9090 "--drain-timeout" $drain "--") }}
{{- else }}
{{- $args = concat $args (list "--shutdown-timeout" $drain "--enable-scale-out" "--enable-prompt-tokens-details") }}
{{- end }}
{{- $args = concat $args (list "--tensor-parallel-size" $engine.gpus) $engine.args }}
{{- with $model.revision }}{{ $args = append $args (print "--revision=" (include "tokenwire.literal" .)) }}{{ end }}
{{- if $model.trustRemoteCode }}{{ $args = append $args "--trust-remote-code" }}{{ end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{ toJson $model.labels }}
spec:
  {{- if not ($engine.autoscaling | default dict).enabled }}
  replicas: {{ $engine.replicas }}
  {{- else }}
  {{- /* An upgrade that only removed this field would end all engines but one. */}}
  {{- with lookup "apps/v1" "Deployment" $.Release.Namespace $name }}
  replicas: {{ .spec.replicas }}
  {{- end }}
  {{- end }}
  strategy:
    # Waiting for a new pod before ending an old one would wait for ever with no spare GPU.
    rollingUpdate: { maxUnavailable: 1, maxSurge: 1 }
  progressDeadlineSeconds: {{ mul (add $engine.startupMinutes 5) 60 }}
  selector:
    matchLabels: {{ toJson $model.selector }}
  template:
    metadata:
      labels: {{ include "tokenwire.podLabels" (list $engine (toYaml $model.labels)) }}
      annotations: {{ include "tokenwire.texts" $engine.podAnnotations }}
    spec:
      {{- include "tokenwire.pod" (list $ $engine $model.account) | nindent 6 }}
      {{- include "tokenwire.gracePeriod" $ | nindent 6 }}
      {{- with $engine.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      securityContext:
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: engine
          image: {{ get $engine.images $engine.kind | quote }}
          {{- if $isOurs }}
          command: [tokenwire, serve, --engine, vllm]
          {{- else if $host }}
          command: [vllm, serve]
          {{- else }}
          # vLLM opens one socket. On :: that takes both families, and fails if the kernel has no IPv6.
          command:
            - sh
            - -c
            - >-
              if grep -qs . /proc/net/if_inet6; then host=::; else host=0.0.0.0; fi;
              model=$1; shift; exec vllm serve "$model" --host "$host" "$@"
            - sh
          {{- end }}
          args: {{ include "tokenwire.args" $args }}
          {{- include "tokenwire.optional" (list "envFrom" $engine.envFrom) | nindent 10 }}
          env:
            - { name: HF_HOME, value: /models }
            - { name: VLLM_NO_USAGE_STATS, value: "1" }
            {{- include "tokenwire.fromSecret" (list (ternary "TOKENWIRE_API_KEY" "VLLM_API_KEY" $isOurs) (include "tokenwire.engineSecret" $) "engine-key") | nindent 12 }}
            {{- if and $training.enabled $isOurs }}
            {{- include "tokenwire.fromSecret" (list "TOKENWIRE_ADMIN_KEY" (include "tokenwire.engineSecret" $) "engine-key") | nindent 12 }}
            {{- else if $training.enabled }}
            - { name: VLLM_SERVER_DEV_MODE, value: "1" }
            - { name: VLLM_ALLOW_RUNTIME_LORA_UPDATING, value: "1" }
            {{- end }}
            {{- include "tokenwire.hubToken" $ | nindent 12 }}
            {{- include "tokenwire.env" $engine.env | nindent 12 }}
          ports:
            - { name: http, containerPort: 8000 }
            {{- if $isOurs }}
            - { name: metrics, containerPort: 9090 }
            {{- end }}
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            failureThreshold: {{ mul $engine.startupMinutes 12 }}
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            {{- if $isOurs }}
            # This fails for as long as the core is hung.
            httpGet: { path: /health, port: http }
            {{- else }}
            exec:
              command: [python3, -c, {{ $.Files.Get "files/vllm_is_alive.py" | toJson }}, "8000"]
            {{- end }}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: {{ mul ($engine.hungMinutes | default 5) 6 }}
          {{- include "tokenwire.preStop" $ | nindent 10 }}
          resources: {{ mergeOverwrite (deepCopy ($engine.resources | default dict)) (dict "limits" (dict $engine.gpuResource $engine.gpus)) | toJson }}
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
            - { name: models, mountPath: /models }
            - { name: shared-memory, mountPath: /dev/shm }
            {{- if $training.existingClaim }}
            - { name: checkpoints, mountPath: /checkpoints, readOnly: true }
            {{- end }}
            {{- with $engine.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        {{- with $training.existingClaim }}
        - name: checkpoints
          persistentVolumeClaim: { claimName: {{ quote . }}, readOnly: true }
        {{- end }}
        - name: models
          {{- with $engine.cache.existingClaim }}
          persistentVolumeClaim: { claimName: {{ quote . }} }
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: {{ quote $engine.sharedMemory }} }
        {{- with $engine.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{ toJson $model.labels }}
  {{- include "tokenwire.annotations" $engine.service | nindent 2 }}
spec:
  # Of the cluster's first IP family only, so that each engine has one address.
  clusterIP: None
  selector: {{ toJson $model.selector }}
  ports:
    - { name: http, port: 8000 }
    {{- if $isOurs }}
    - { name: metrics, port: 9090 }
    {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{ toJson $model.labels }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ toJson $model.selector }}
{{- if $policy.enabled }}
{{- $callers := $policy.alsoAllow }}
{{- $readers := $policy.alsoAllow }}
{{- if $.Values.monitoring.engines }}
{{- if $isOurs }}
{{- $readers = include "tokenwire.metricsReaders" $ | fromJsonArray }}
{{- else }}
{{- $callers = concat ($policy.metricsFrom | default list) $callers }}
{{- if not $callers }}
{{- fail "Stock vLLM has its metrics on the port of its API, parts of which take no key. With monitoring.engines, name your Prometheus in networkPolicy.metricsFrom." }}
{{- end }}
{{- end }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{ toJson $model.labels }}
spec:
  podSelector:
    matchLabels: {{ toJson $model.selector }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 8000 }]
      from:
        - podSelector:
            matchLabels: {{- include "tokenwire.selector" (list $ "gateway") | nindent 14 }}
        {{- with $callers }}{{ toYaml . | nindent 8 }}{{ end }}
    {{- if and $isOurs $readers }}
    - ports: [{ port: 9090 }]
      from: {{ toJson $readers }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
