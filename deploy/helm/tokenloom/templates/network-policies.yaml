{{- if .Values.networkPolicy.enabled }}
{{- $peers := dict }}
{{- range list "gateway" "worker" }}
{{- $labels := include "tokenloom.roleSelector" (list $ .) | fromYaml }}
{{- $_ := set $peers . (dict "podSelector" (dict "matchLabels" $labels)) }}
{{- end }}
{{- $callers := .Values.networkPolicy.callers }}
{{- $scrapers := .Values.networkPolicy.scrapers }}
{{- /* By role and port, who may connect. An empty list admits anyone. */}}
{{- $rules := dict
  "gateway" (dict "50051" $callers "8000" $callers "9400" $scrapers)
  "tokenizer" (dict "50052" (list $peers.gateway) "9400" $scrapers)
  "worker" (dict "9400" $scrapers)
}}
{{- range until (int .Values.gateway.processes) }}
{{- $_ := set $rules.gateway (add 50053 . | toString) (list $peers.worker) }}
{{- end }}
{{- if include "tokenloom.bundledRedis" . }}
{{- $_ := set $rules "redis" (dict "6379" (list $peers.gateway $peers.worker)) }}
{{- end }}
{{- range $role, $ports := $rules }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tokenloom.metadata" (list $ $role) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "tokenloom.roleSelector" (list $ $role) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- range $port, $from := $ports }}
    - ports: [{port: {{ $port }}}]
      {{- with $from }}
      from: {{ toJson . }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
