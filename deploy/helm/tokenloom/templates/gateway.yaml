{{- $v := .Values }}
{{- $ports := dict "grpc" 50051 "workers" 50053 }}
{{- $args := list "--port=50051" "--worker-port=50053" "--advertise-address=$(POD_IP)" }}
{{- $args = append $args (printf "--tokenizer=%s-tokenizer:50052" (include "tokenloom.name" .)) }}
{{- $args = append $args (printf "--drain-timeout=%d" (int $v.gateway.drainSeconds)) }}
{{- $args = append $args (printf "--max-connection-age=%d" (int $v.gateway.maxConnectionSeconds)) }}
{{- if gt (int $v.gateway.processes) 1 }}
{{- $args = append $args (printf "--gateway-processes=%d" (int $v.gateway.processes)) }}
{{- end }}
{{- if $v.service.httpPort }}
{{- $_ := set $ports "http" 8000 }}
{{- $args = append $args "--http-port=8000" }}
{{- end }}
{{- if or $v.apiKeys.keys $v.apiKeys.existingSecret }}
{{- $args = append $args "--api-keys=/etc/tokenloom/keys/api-keys" }}
{{- end }}
{{- if $v.tls.existingSecret }}
{{- $args = concat $args (list "--tls-cert=/etc/tokenloom/tls/tls.crt" "--tls-key=/etc/tokenloom/tls/tls.key") }}
{{- end }}
{{- if $v.tls.requireClientCertificate }}
{{- $_ := required "tls.requireClientCertificate needs tls.existingSecret" $v.tls.existingSecret }}
{{- $args = append $args "--tls-client-ca=/etc/tokenloom/tls/ca.crt" }}
{{- end }}
{{- $selector := include "tokenloom.roleSelector" (list . "gateway") }}
{{ include "tokenloom.role" (dict
  "root" . "role" "gateway" "values" $v.gateway "name" "gateway" "selector" $selector
  "image" "gateway" "args" $args "ports" $ports "lingerSeconds" 5 "startupSeconds" 120
) }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tokenloom.metadata" (list . "") | nindent 2 }}
  annotations: {{ toJson $v.service.annotations }}
spec:
  type: {{ $v.service.type }}
  selector:
    {{- $selector | nindent 4 }}
  ports:
    - name: grpc
      port: {{ $v.service.grpcPort }}
      targetPort: grpc
      appProtocol: {{ empty $v.tls.existingSecret | ternary "kubernetes.io/h2c" "tls" }}
    {{- with $v.service.httpPort }}
    - name: http
      port: {{ . }}
      targetPort: http
      appProtocol: {{ empty $v.tls.existingSecret | ternary "http" "https" }}
    {{- end }}
