{{- $args := list "--port=50052" }}
{{- range $model := include "tokenloom.models" . | fromJsonArray }}
{{- $args = append $args (printf "--model=%s=%s" .name .location) }}
{{- range $name, $_ := .adapters }}
{{- $args = append $args (printf "--adapter-of=%s=%s" $name $model.name) }}
{{- end }}
{{- with .previous }}{{ $args = append $args (printf "--previous-model=%s=%s" $model.name .) }}{{ end }}
{{- end }}
{{- $selector := include "tokenloom.roleSelector" (list . "tokenizer") }}
{{- /* It lingers until DNS caches, which keep an answer for 30 s, name its successors. */}}
{{ include "tokenloom.role" (dict
  "root" . "role" "tokenizer" "values" .Values.tokenizer "name" "tokenizer" "selector" $selector
  "image" "tokenizer" "args" $args "ports" (dict "grpc" 50052) "lingerSeconds" 35 "startupSeconds" 600
) }}
---
# Headless, so that each gateway spreads its calls over every replica.
apiVersion: v1
kind: Service
metadata:
  {{- include "tokenloom.metadata" (list . "tokenizer") | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- $selector | nindent 4 }}
  ports:
    - {name: grpc, port: 50052, targetPort: grpc}
