{{/* Starts every name. It is short enough to leave room for a model's. */}}
{{- define "tokenloom.name" -}}
{{- $name := contains "tokenloom" .Release.Name | ternary .Release.Name (printf "%s-tokenloom" .Release.Name) -}}
{{- include "tokenloom.slug" (list $name 30) -}}
{{- end }}

{{/* A DNS label of at most so many characters. A hash keeps texts apart that had to be changed. */}}
{{- define "tokenloom.slug" -}}
{{- $text := index . 0 -}}
{{- $most := index . 1 -}}
{{- if and (regexMatch "^[a-z]([-a-z0-9]*[a-z0-9])?$" $text) (le (len $text) $most) -}}
{{- $text -}}
{{- else -}}
{{- $plain := regexReplaceAll "^[^a-z]+" (regexReplaceAll "[^a-z0-9]+" (base $text | lower) "-") "" -}}
{{- printf "%s-%s" ($plain | trunc (sub $most 6 | int) | trimSuffix "-" | default "x") (sha256sum $text | trunc 5) -}}
{{- end -}}
{{- end }}

{{- define "tokenloom.selector" -}}
app.kubernetes.io/name: tokenloom
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the root, a role and, for a model's workers, the model's slug. */}}
{{- define "tokenloom.roleSelector" -}}
{{ include "tokenloom.selector" (index . 0) }}
app.kubernetes.io/component: {{ index . 1 }}
{{- range slice . 2 }}
tokenloom/model: {{ . | quote }}
{{- end }}
{{- end }}

{{/* Takes the root, what follows the release's name and, perhaps, more labels. */}}
{{- define "tokenloom.metadata" -}}
{{- $ := index . 0 -}}
name: {{ include "tokenloom.name" $ }}{{ with index . 1 }}-{{ . }}{{ end }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "tokenloom.selector" $ | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
  {{- range slice . 2 }}
  {{- with . }}{{ toYaml . | nindent 2 }}{{ end }}
  {{- end }}
{{- end }}

{{- define "tokenloom.bundledRedis" -}}
{{- if not (or .Values.redis.url .Values.redis.existingSecret) }}true{{ end -}}
{{- end }}

{{/* Takes the root, the name of an existing Secret or nothing, and a key. */}}
{{- define "tokenloom.fromSecret" -}}
valueFrom:
  secretKeyRef:
    name: {{ index . 1 | default (include "tokenloom.name" (index . 0)) | quote }}
    key: {{ index . 2 }}
{{- end }}
