{{/*
The models as JSON, each with the worker's defaults and with its name, slug, location and previous.
Tokenizer workers keep the previous location's tokenizer, which old model workers need until the
last has gone. The live Deployment remembers it, so that a later upgrade does not take it away.
*/}}
{{- define "tokenloom.models" -}}
{{- $models := list -}}
{{- $seen := dict -}}
{{- range .Values.models -}}
{{- $model := mergeOverwrite (deepCopy $.Values.worker) (deepCopy .) -}}
{{- $name := .name | default .source -}}
{{- if hasKey $seen $name }}{{ fail (printf "models: %q is given twice" $name) }}{{ end -}}
{{- $_ := set $seen $name true -}}
{{- if gt (int $model.minReplicas) (int $model.maxReplicas) -}}
{{- fail (printf "models: minReplicas of %q is above its maxReplicas" $name) -}}
{{- end -}}
{{- if and .revision (hasPrefix "/" .source) -}}
{{- fail (printf "models: %q is a folder, so it cannot have a revision" $name) -}}
{{- end -}}
{{- $slug := include "tokenloom.slug" (list $name 25) -}}
{{- $location := list .source .revision | compact | join "@" -}}
{{- $live := lookup "apps/v1" "Deployment" $.Release.Namespace (printf "%s-worker-%s" (include "tokenloom.name" $) $slug) -}}
{{- $notes := dig "metadata" "annotations" dict $live -}}
{{- $running := get $notes "tokenloom/location" -}}
{{- $previous := .previous | default (eq $running $location | ternary (get $notes "tokenloom/previous") $running) -}}
{{- $models = append $models (mergeOverwrite $model (dict "name" $name "slug" $slug "location" $location "previous" $previous)) -}}
{{- end -}}
{{- toJson $models -}}
{{- end }}
