{{- with .Values.autoscaling }}
{{- if .enabled }}
{{- if not (or .selector $.Values.monitoring.serviceMonitor) }}
{{- fail "autoscaling needs monitoring.serviceMonitor, or an autoscaling.selector for series that are scraped another way" }}
{{- end }}
{{- $settings := . }}
{{- $name := include "tokenloom.name" $ }}
{{- $release := .selector | default (printf "namespace=%q,job=\"%s-metrics\"" $.Release.Namespace $name) }}
{{- range include "tokenloom.models" $ | fromJsonArray }}
{{- /* Gateways report what waits even with no worker, so no answer at all means a broken scrape. */}}
{{- $series := printf "{%s,model_name=%q}" $release .name }}
{{- $query := printf "sum(tokenloom:num_requests_waiting%s) + (sum(tokenloom:num_requests_running%s) or vector(0))" $series $series }}
{{- $trigger := dict "serverAddress" $settings.prometheusUrl "query" $query "threshold" (toString .targetRequests) "ignoreNullValues" "false" }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "tokenloom.metadata" (list $ (printf "worker-%s" .slug)) | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ $name }}-worker-{{ .slug }}
  minReplicaCount: {{ int .minReplicas }}
  maxReplicaCount: {{ int .maxReplicas }}
  {{- if not .minReplicas }}
  pollingInterval: 5
  cooldownPeriod: {{ int $settings.scaleDownSeconds }}
  {{- end }}
  advanced:
    horizontalPodAutoscalerConfig:
      name: {{ $name }}-worker-{{ .slug }} # KEDA's own choice would be too long.
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ int $settings.scaleDownSeconds }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        {{- mergeOverwrite $trigger $settings.triggerMetadata | toYaml | nindent 8 }}
      {{- with $settings.authenticationRef }}
      authenticationRef: {name: {{ quote . }}}
      {{- end }}
{{- end }}
{{- end }}
{{- end }}
