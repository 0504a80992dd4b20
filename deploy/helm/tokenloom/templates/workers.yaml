{{- range include "tokenloom.models" . | fromJsonArray }}
{{- $device := empty .gpus | ternary "cpu" "cuda" }}
{{- $args := list (printf "--model=%s=%s" .name .location) (printf "--device=%s" $device) }}
{{- $args = append $args (printf "--drain-timeout=%d" (int .drainSeconds)) }}
{{- range $name, $source := .adapters }}
{{- $args = append $args (printf "--adapter=%s=%s" $name $source) }}
{{- end }}
{{- with $.Values.prefixCache.gibibytes }}
{{- $args = concat $args (list "--prefix-cache-dir=/prefixes" (printf "--prefix-cache-disk-mib=%d" (mul . 921))) }}
{{- end }}
{{- if .gpus }}
{{- $_ := mergeOverwrite .resources (dict "limits" (dict "nvidia.com/gpu" 1)) }}
{{- $_ := set . "tolerations" (append (.tolerations | default list) (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule")) }}
{{- end }}
---
{{ include "tokenloom.role" (dict
  "root" $ "role" "worker" "values" . "name" (printf "worker-%s" .slug)
  "selector" (include "tokenloom.roleSelector" (list $ "worker" .slug))
  "image" (printf "worker-%s" $device) "args" $args "ports" dict
  "lingerSeconds" 0 "startupSeconds" .startupSeconds "scaled" $.Values.autoscaling.enabled
  "annotations" (dict "tokenloom/location" .location "tokenloom/previous" .previous)
) }}
{{- end }}
