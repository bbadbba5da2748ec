{{- if ne .Values.engine.kind "none" }}
{{- $name := printf "%s-engines" (include "tokenwire.name" .) }}
{{- $engine := .Values.engine }}
{{- $isOurs := eq $engine.kind "tokenwire" }}
{{- $vllmArgs := concat (list "--tensor-parallel-size" $engine.gpus) $engine.args }}
{{- with .Values.revision }}{{ $vllmArgs = append $vllmArgs (print "--revision=" .) }}{{ end }}
{{- if .Values.trustRemoteCode }}{{ $vllmArgs = append $vllmArgs "--trust-remote-code" }}{{ end }}
{{- $training := .Values.training | default dict }}
{{- if and $training.enabled (not $isOurs) (not .Values.networkPolicy.enabled) }}
{{- fail "Stock vLLM's control routes take no key. With training.enabled, set networkPolicy.enabled or engine.kind=tokenwire." }}
{{- end }}
{{- $drain := .Values.shutdown.drainSeconds }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "tokenwire.labels" (list . "engine") | nindent 4 }}
spec:
  {{- if not ($engine.autoscaling | default dict).enabled }}
  replicas: {{ $engine.replicas }}
  {{- else }}
  {{- /* An upgrade that only removed this field would end all engines but one. */}}
  {{- with lookup "apps/v1" "Deployment" .Release.Namespace $name }}
  replicas: {{ .spec.replicas }}
  {{- end }}
  {{- end }}
  strategy:
    # Waiting for a new pod before ending an old one would wait for ever with no spare GPU.
    rollingUpdate: { maxUnavailable: 1, maxSurge: 1 }
  progressDeadlineSeconds: {{ mul (add $engine.startupMinutes 5) 60 }}
  selector:
    matchLabels: {{- include "tokenwire.selector" (list . "engine") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tokenwire.labels" (list . "engine") | nindent 8 }}
      annotations: {{ toJson $engine.podAnnotations }}
    spec:
      {{- include "tokenwire.pod" (list . $engine) | nindent 6 }}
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
          args: {{ concat (list .Values.model "--host" "0.0.0.0" "--port" 8000 "--metrics-port" 9090 "--drain-timeout" $drain "--") $vllmArgs | include "tokenwire.args" }}
          {{- else }}
          command: [vllm, serve]
          args: {{ concat (list .Values.model "--host" "0.0.0.0" "--port" 8000 "--shutdown-timeout" $drain "--enable-scale-out" "--enable-prompt-tokens-details") $vllmArgs | include "tokenwire.args" }}
          {{- end }}
          env:
            - { name: HF_HOME, value: /models }
            - { name: VLLM_NO_USAGE_STATS, value: "1" }
            {{- include "tokenwire.fromSecret" (list (ternary "TOKENWIRE_API_KEY" "VLLM_API_KEY" $isOurs) (include "tokenwire.engineSecret" .) "engine-key") | nindent 12 }}
            {{- if and $training.enabled $isOurs }}
            {{- include "tokenwire.fromSecret" (list "TOKENWIRE_ADMIN_KEY" (include "tokenwire.engineSecret" .) "engine-key") | nindent 12 }}
            {{- else if $training.enabled }}
            - { name: VLLM_SERVER_DEV_MODE, value: "1" }
            - { name: VLLM_ALLOW_RUNTIME_LORA_UPDATING, value: "1" }
            {{- end }}
            {{- include "tokenwire.hubToken" . | nindent 12 }}
            {{- with $engine.env }}{{ toYaml . | nindent 12 }}{{ end }}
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
              command: [python3, -c, {{ .Files.Get "files/vllm_is_alive.py" | toJson }}, "8000"]
            {{- end }}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: {{ mul ($engine.hungMinutes | default 5) 6 }}
          {{- include "tokenwire.preStop" . | nindent 10 }}
          resources: {{ mergeOverwrite (deepCopy $engine.resources) (dict "limits" (dict $engine.gpuResource $engine.gpus)) | toJson }}
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
            - { name: models, mountPath: /models }
            - { name: shared-memory, mountPath: /dev/shm }
            {{- if $training.existingClaim }}
            - { name: checkpoints, mountPath: /checkpoints, readOnly: true }
            {{- end }}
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
          emptyDir: { medium: Memory, sizeLimit: {{ $engine.sharedMemory }} }
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "tokenwire.labels" (list . "engine") | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "tokenwire.selector" (list . "engine") | nindent 4 }}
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
  labels: {{- include "tokenwire.labels" (list . "engine") | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "tokenwire.selector" (list . "engine") | nindent 6 }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "tokenwire.labels" (list . "engine") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "tokenwire.selector" (list . "engine") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 8000 }]
      from:
        - podSelector:
            matchLabels: {{- include "tokenwire.selector" (list . "gateway") | nindent 14 }}
        {{- with .Values.networkPolicy.alsoAllow }}{{ toYaml . | nindent 8 }}{{ end }}
    {{- if and $isOurs .Values.networkPolicy.alsoAllow }}
    - ports: [{ port: 9090 }]
      from: {{ toJson .Values.networkPolicy.alsoAllow }}
    {{- end }}
{{- end }}
{{- end }}
