{{/* Takes (list DEFAULTS OWN), and changes DEFAULTS as Helm does: maps merge, and null removes. */}}
{{- define "tokenwire.override" -}}
{{- $into := first . }}
{{- range $key, $value := last . }}
{{- if kindIs "invalid" $value }}{{ $_ := unset $into $key }}
{{- else if and (kindIs "map" $value) (kindIs "map" (get $into $key)) }}
{{- include "tokenwire.override" (list (get $into $key) $value) }}
{{- else }}{{ $_ := set $into $key $value }}{{ end }}
{{- end }}
{{- end }}

{{/*
Every model, as a JSON list: the entries of `models`, or else the one of `model`. Each also has
  engine      its own values over the defaults
  servedName  the name that clients and metrics know it by
  objects     the name of its engines' objects
  selector    the labels that select its engines, and `labels`, those that its objects have
  account     the name of its engines' service account, if the chart creates one unnamed
  path        where its engine's values are, for messages
*/}}
{{- define "tokenwire.models" -}}
{{- $name := include "tokenwire.name" . }}
{{- $values := .Values }}
{{- if and $values.models $values.engine.upstreams }}
{{- fail "With models, give upstreams in the engine of each entry, and not in engine.upstreams." }}
{{- end }}
{{- $models := list }}
{{- $seen := dict }}
{{- range $i, $entry := $values.models | default (list (dict "model" $values.model)) }}
{{- $model := deepCopy $entry }}
{{- $served := $entry.servedName | default $entry.model }}
{{- $path := ternary (printf "models[%d].engine" $i) "engine" (not (empty $values.models)) }}
{{- if hasKey $seen $served }}
{{- fail (printf "Two entries of models are served as %q. Give one another servedName." $served) }}
{{- end }}
{{- $_ := set $seen $served true }}

{{- $engine := deepCopy $values.engine }}
{{- include "tokenwire.override" (list $engine ($entry.engine | default dict)) }}
{{- if eq (eq $engine.kind "none") (empty $engine.upstreams) }}
{{- fail (printf "Give %s.upstreams if, and only if, %s.kind is none." $path $path) }}
{{- end }}
{{- $args := list }}
{{- range $engine.args }}{{ $args = append $args (include "tokenwire.text" .) }}{{ end }}
{{- $_ := set $engine "args" $args }}
{{- range $args }}
{{- if and $values.models (regexMatch "^--served[-_]model[-_]name(=|$)" .) }}
{{- fail (printf "With models, give models[%d].servedName, and not --served-model-name in args." $i) }}
{{- end }}
{{- end }}

{{- $objects := printf "%s-engines" $name }}
{{- $account := $objects }}
{{- $selector := include "tokenwire.selector" (list $ "engine") | fromYaml }}
{{- if and (eq $entry.model $values.model) (eq $served $values.model) }}
{{- /* The model that `model` names keeps its objects, and so its running engines, in a list. */}}
{{- range list "revision" "trustRemoteCode" }}
{{- if not (hasKey $model .) }}{{ $_ := set $model . (get $values .) }}{{ end }}
{{- end }}
{{- else }}
{{- /* The digests keep apart the names that are equal once they are cut or in lower case. */}}
{{- $word := regexReplaceAll "[^a-z0-9]+" (base $served | lower) "-" | trimAll "-" | default "model" }}
{{- $objects = printf "%s-%s" (printf "%s-%s" $name $word | trunc 54 | trimAll "-") (print $name "/" $served | sha256sum | trunc 8) }}
{{- $label := printf "%s-%s" (trunc 54 $word | trimAll "-") (sha256sum $served | trunc 8) }}
{{- /* A selector cannot be changed, and that of `model` would also match pods of the same name. */}}
{{- $selector = merge (dict "app.kubernetes.io/name" (print $.Chart.Name "-engine") "tokenwire/model" $label) $selector }}
{{- if ($entry.engine | default dict).serviceAccount }}{{ $account = $objects }}{{ end }}
{{- end }}
{{- $labels := merge (deepCopy $selector) (include "tokenwire.labels" (list $ "engine") | fromYaml) }}
{{- $more := dict "engine" $engine "servedName" $served "objects" $objects "selector" $selector "labels" $labels "account" $account "path" $path }}
{{- $models = append $models (merge $more (omit $model "engine")) }}
{{- end }}
{{- toJson $models }}
{{- end }}

{{/* The gateways' --models file. A table is headed by the name that the model's engines serve. */}}
{{- define "tokenwire.modelsFile" -}}
{{- $tables := dict }}
{{- range $model := include "tokenwire.models" . | fromJsonArray }}
{{- $table := dict }}
{{- range list "revision" "trustRemoteCode" "tokenizer" "chatTemplate" "replyFormat" "conversationNamespace" }}
{{- if get $model . }}{{ $_ := set $table (snakecase .) (get $model .) }}{{ end }}
{{- end }}
{{- $heading := ternary .model .servedName (eq .engine.kind "none") }}
{{- if ne $heading .servedName }}{{ $_ := set $table "served_model_name" .servedName }}{{ end }}
{{- if hasKey $tables $heading }}{{ fail (printf "The engines of two entries of models serve %q." $heading) }}{{ end }}
{{- $_ := set $tables $heading $table }}
{{- end }}
{{- include "tokenwire.toml" $tables }}
{{- end }}

{{/*
Takes (list $ MODEL). The address that its engines listen on, or nothing for both IP families.
Engines that already run on 0.0.0.0 in an IPv4 Service keep it, as a change would only restart them.
*/}}
{{- define "tokenwire.engineHost" -}}
{{- $namespace := (first .).Release.Namespace }}
{{- $model := last . }}
{{- if $model.engine.host }}{{ $model.engine.host }}
{{- else }}
{{- $families := dig "spec" "ipFamilies" list (lookup "v1" "Service" $namespace $model.objects) }}
{{- range dig "spec" "template" "spec" "containers" list (lookup "apps/v1" "Deployment" $namespace $model.objects) }}
{{- if and (eq .name "engine") (eq (join "," $families) "IPv4") (contains " --host 0.0.0.0 --port " (join " " .args)) }}0.0.0.0{{ end }}
{{- end }}
{{- end }}
{{- end }}

{{/* The NetworkPolicy peers that may read a port that has only metrics, as a JSON list. */}}
{{- define "tokenwire.metricsReaders" -}}
{{- $readers := .Values.networkPolicy.metricsFrom | default list }}
{{- if and (not $readers) .Values.monitoring.serviceMonitor }}
{{- $readers = list (dict "namespaceSelector" dict) }}
{{- end }}
{{- concat $readers .Values.networkPolicy.alsoAllow | default list | toJson }}
{{- end }}
