{{- $name := include "tokenwire.name" . }}
{{- $parts := list (list .Values.gateway $name "gateway") }}
{{- range include "tokenwire.models" . | fromJsonArray }}
{{- if ne .engine.kind "none" }}{{ $parts = append $parts (list .engine .account "engine") }}{{ end }}
{{- end }}
{{- if include "tokenwire.runsValkey" . }}
{{- $parts = append $parts (list (include "tokenwire.valkey" . | fromYaml) (print $name "-valkey") "valkey") }}
{{- end }}
{{- $created := dict }}
{{- range $parts }}
{{- $values := (first .).serviceAccount | default dict }}
{{- $account := include "tokenwire.serviceAccount" (initial .) }}
{{- $annotations := include "tokenwire.annotations" $values }}
{{- if not $values.create }}
{{- if $annotations }}{{ fail "serviceAccount.annotations needs serviceAccount.create." }}{{ end }}
{{- else if not (hasKey $created $account) }}
{{- $_ := set $created $account $annotations }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ quote $account }}
  labels: {{- include "tokenwire.labels" (list $ (last .)) | nindent 4 }}
  {{- $annotations | nindent 2 }}
{{- else if ne (get $created $account) $annotations }}
{{- fail (printf "The service account %s is created twice, with different annotations." $account) }}
{{- end }}
{{- end }}
