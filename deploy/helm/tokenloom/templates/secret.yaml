{{- $v := .Values }}
{{- $given := dict "url" $v.redis.url "token" $v.hub.token "api-keys" (join "\n" $v.apiKeys.keys) }}
{{- $live := lookup "v1" "Secret" .Release.Namespace (include "tokenloom.name" .) }}
{{- $data := dict }}
{{- range $key, $value := $given }}
{{- if $value }}{{ $_ := set $data $key (b64enc $value) }}{{ end }}
{{- end }}
{{- if not $v.internal.existingSecret }}
{{- /* Kept through upgrades, or old and new pods would refuse one another. */}}
{{- range list "internal-secret" "redis-password" }}
{{- $_ := set $data . (dig "data" . (randAlphaNum 32 | b64enc) $live) }}
{{- end }}
{{- end }}
{{- with $data }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "tokenloom.metadata" (list $ "") | nindent 2 }}
data:
  {{- toYaml . | nindent 2 }}
{{- end }}
