{{- $name := include "tokenwire.name" . }}
{{- $paths := include "tokenwire.publicPaths" . | fromYaml }}
{{- with .Values.ingress }}
{{- if .enabled }}
{{- $nginx := "nginx.ingress.kubernetes.io" }}
{{- $streaming := dict (print $nginx "/proxy-buffering") "off" (print $nginx "/proxy-read-timeout") "3600" (print $nginx "/proxy-body-size") "16m" }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}
  labels: {{- include "tokenwire.labels" (list $ "gateway") | nindent 4 }}
  annotations: {{ mergeOverwrite $streaming (include "tokenwire.texts" .annotations | fromJson) | toJson }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - { hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }} }
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          {{- range $kind, $list := $paths }}
          {{- range $list }}
          - path: {{ . }}
            {{- /* ingress-nginx allows a dot only in a path of this type. */}}
            pathType: {{ ternary "ImplementationSpecific" (title $kind) (contains "." .) }}
            backend:
              service: { name: {{ $name }}, port: { name: http } }
          {{- end }}
          {{- end }}
{{- end }}
{{- end }}
{{- with .Values.httpRoute }}
{{- if .enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ $name }}
  labels: {{- include "tokenwire.labels" (list $ "gateway") | nindent 4 }}
spec:
  parentRefs: {{ toJson .parentRefs }}
  hostnames: {{ toJson .hostnames }}
  rules:
    {{- range $kind, $list := $paths }}
    - matches:
        {{- range $list }}
        - path: { type: {{ ternary "Exact" "PathPrefix" (eq $kind "exact") }}, value: {{ . }} }
        {{- end }}
      timeouts: { request: 0s } # No limit, since a hold or a stream may last for many minutes.
      backendRefs:
        - { name: {{ $name }}, port: {{ $.Values.service.port }} }
    {{- end }}
{{- end }}
{{- end }}
