{{- $monitoring := .Values.monitoring }}
apiVersion: v1
kind: Service
metadata:
  {{- include "tokenloom.metadata" (list . "metrics" (dict "app.kubernetes.io/component" "metrics")) | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "tokenloom.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9400, targetPort: metrics}
{{- if $monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "tokenloom.metadata" (list . "" $monitoring.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "tokenloom.roleSelector" (list . "metrics") | nindent 6 }}
  endpoints:
    - {port: metrics, interval: {{ $monitoring.interval }}}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "tokenloom.metadata" (list . "" $monitoring.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tokenloom.metadata" (list . "dashboard" $monitoring.labels (dict "grafana_dashboard" "1")) | nindent 2 }}
data:
  tokenloom.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
