{{- if include "tokenwire.runsValkey" . }}
{{- $name := printf "%s-valkey" (include "tokenwire.name" .) }}
{{- $valkey := include "tokenwire.valkey" . | fromYaml }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "tokenwire.labels" (list . "valkey") | nindent 4 }}
spec:
  replicas: 1
  # Two at once would be two stores behind one address.
  strategy: { type: Recreate }
  selector:
    matchLabels: {{- include "tokenwire.selector" (list . "valkey") | nindent 6 }}
  template:
    metadata:
      # No version and no grace period from `shutdown`: any change here would empty the store.
      labels: {{ include "tokenwire.podLabels" (list $valkey (include "tokenwire.selector" (list . "valkey"))) }}
      annotations: {{ include "tokenwire.texts" $valkey.podAnnotations }}
    spec:
      {{- include "tokenwire.pod" (list . $valkey $name) | nindent 6 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: valkey
          image: {{ $valkey.image | quote }}
          # The shell drops a newline at the end of the password, as the gateways do.
          command:
            - sh
            - -c
            - >-
              exec valkey-server "$@" --user default on ">$(printf %s "$PASSWORD")"
              "~tokenwire:*" +@all -@dangerous +info
            - sh
          args:
            [
              --bind, "* -::*", --port, "6379", --save, "", --appendonly, "no",
              --maxmemory, "{{ int $valkey.memoryMiB }}mb", --maxmemory-policy, noeviction,
            ]
          {{- include "tokenwire.optional" (list "envFrom" $valkey.envFrom) | nindent 10 }}
          env:
            {{- include "tokenwire.valkeyPassword" (list . "PASSWORD") | nindent 12 }}
          ports:
            - { name: valkey, containerPort: 6379 }
          readinessProbe:
            tcpSocket: { port: valkey }
            periodSeconds: 2
          # Beyond maxmemory: fragmentation, the buffers of writes in flight, and the program.
          {{- $memory := printf "%dMi" (add (div (mul $valkey.memoryMiB 3) 2) 256) }}
          resources:
            requests: { cpu: {{ quote $valkey.cpu }}, memory: {{ $memory }} }
            limits: { memory: {{ $memory }} }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          {{- include "tokenwire.optional" (list "volumeMounts" $valkey.extraVolumeMounts) | nindent 10 }}
      {{- include "tokenwire.optional" (list "volumes" $valkey.extraVolumes) | nindent 6 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "tokenwire.labels" (list . "valkey") | nindent 4 }}
  {{- include "tokenwire.annotations" $valkey.service | nindent 2 }}
spec:
  selector: {{- include "tokenwire.selector" (list . "valkey") | nindent 4 }}
  ports:
    - { name: valkey, port: 6379 }
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "tokenwire.labels" (list . "valkey") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "tokenwire.selector" (list . "valkey") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 6379 }]
      from:
        - podSelector:
            matchLabels: {{- include "tokenwire.selector" (list . "gateway") | nindent 14 }}
{{- end }}
{{- end }}
