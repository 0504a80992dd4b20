{{/* What the restricted Pod Security level asks for. Takes a pod's settings and its user's id. */}}
{{- define "tokenloom.podSettings" -}}
automountServiceAccountToken: false
# A Service named tokenloom would otherwise set TOKENLOOM_PORT.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: {{ .user }}
  runAsGroup: {{ .user }}
  fsGroup: {{ .user }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with pick .values "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "tokenloom.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "tokenloom.podIp" -}}
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
{{- end }}

{{/* Takes the root and a role. */}}
{{- define "tokenloom.env" -}}
{{- $ := index . 0 -}}
{{- $role := index . 1 -}}
{{- $v := $.Values -}}
{{ include "tokenloom.podIp" $ }}
- {name: HOME, value: /tmp}
- name: TOKENLOOM_INTERNAL_SECRET
  {{- include "tokenloom.fromSecret" (list $ $v.internal.existingSecret "internal-secret") | nindent 2 }}
{{- if ne $role "tokenizer" }}
- name: TOKENLOOM_REDIS_PREFIX
  value: tokenloom:{{ $.Release.Namespace }}:{{ $.Release.Name }}
{{- if include "tokenloom.bundledRedis" $ }}
- name: REDIS_PASSWORD
  {{- include "tokenloom.fromSecret" (list $ $v.internal.existingSecret "redis-password") | nindent 2 }}
- name: TOKENLOOM_REDIS_URL
  value: redis://:$(REDIS_PASSWORD)@{{ include "tokenloom.name" $ }}-redis:6379
{{- else }}
- name: TOKENLOOM_REDIS_URL
  {{- include "tokenloom.fromSecret" (list $ $v.redis.existingSecret "url") | nindent 2 }}
{{- end }}
{{- end }}
{{- if ne $role "gateway" }}
- {name: HF_HOME, value: /models}
{{- if or $v.hub.token $v.hub.existingSecret }}
- name: HF_TOKEN
  {{- include "tokenloom.fromSecret" (list $ $v.hub.existingSecret "token") | nindent 2 }}
{{- end }}
{{- end }}
{{- if $v.monitoring.otlpEndpoint }}
- {name: TOKENLOOM_OTLP_ENDPOINT, value: {{ quote $v.monitoring.otlpEndpoint }}}
- {name: OTEL_TRACES_SAMPLER, value: parentbased_traceidratio}
- {name: OTEL_TRACES_SAMPLER_ARG, value: {{ quote $v.monitoring.traceRatio }}}
{{- end }}
{{- with $v.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* A role's volumes, as JSON, by where they are mounted. Takes the root and the role. */}}
{{- define "tokenloom.volumes" -}}
{{- $ := index . 0 -}}
{{- $v := $.Values -}}
{{- $name := include "tokenloom.name" $ -}}
{{- $volumes := dict "/tmp" (dict "emptyDir" dict) -}}
{{- $secrets := dict "internal-tls" (dict "secretName" $v.internal.tlsSecret) -}}
{{- if eq (index . 1) "gateway" -}}
{{- $_ := set $secrets "tls" (dict "secretName" $v.tls.existingSecret) -}}
{{- $keys := $v.apiKeys.existingSecret | default (empty $v.apiKeys.keys | ternary "" $name) -}}
{{- $_ := set $secrets "keys" (dict "secretName" $keys "items" (list (dict "key" "api-keys" "path" "api-keys"))) -}}
{{- else if or $v.modelCache.existingClaim $v.modelCache.size -}}
{{- $claim := $v.modelCache.existingClaim | default (printf "%s-models" $name) -}}
{{- $_ := set $volumes "/models" (dict "persistentVolumeClaim" (dict "claimName" $claim)) -}}
{{- else -}}
{{- $_ := set $volumes "/models" (dict "emptyDir" dict) -}}
{{- end -}}
{{- if and (eq (index . 1) "worker") $v.prefixCache.gibibytes -}}
{{- $claim := $v.prefixCache.existingClaim | default (printf "%s-prefixes" $name) -}}
{{- $_ := set $volumes "/prefixes" (dict "persistentVolumeClaim" (dict "claimName" $claim)) -}}
{{- end -}}
{{- range $folder, $secret := $secrets -}}
{{- if $secret.secretName }}{{ $_ := set $volumes (printf "/etc/tokenloom/%s" $folder) (dict "secret" $secret) }}{{ end -}}
{{- end -}}
{{- toJson $volumes -}}
{{- end }}
