{{/*
A role's Deployment and disruption budget. Takes a dictionary of:
  root, role, values   the chart, the command, and the role's values
  name, selector       what follows the release's name, and the labels that pick its pods
  image, args, ports   the image's suffix, the role's own flags, and its own ports by name
  lingerSeconds        how long it serves on after Kubernetes has stopped listing it
  startupSeconds       how long it may take to become ready
  scaled, annotations  whether an autoscaler owns the replica count; the Deployment's annotations
*/}}
{{- define "tokenloom.role" -}}
{{- $root := .root -}}
{{- $v := $root.Values -}}
{{- $volumes := include "tokenloom.volumes" (list $root .role) | fromJson -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tokenloom.metadata" (list $root .name) | nindent 2 }}
  {{- with .annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- if not .scaled }}
  replicas: {{ int .values.replicas }}
  {{- end }}
  strategy: {{ .values.strategy | default (dict "rollingUpdate" (dict "maxUnavailable" 0 "maxSurge" "25%")) | toJson }}
  minReadySeconds: 5
  progressDeadlineSeconds: {{ add .startupSeconds 600 }}
  selector:
    matchLabels:
      {{- .selector | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (fromYaml .selector) (.values.podLabels | default dict) | toJson }}
      {{- $secrets := eq .role "gateway" | ternary (list $v.redis.url $v.apiKeys.keys) (list $v.redis.url $v.hub.token) }}
      annotations: {{ merge (dict "tokenloom/secrets" (toJson $secrets | sha256sum | trunc 8)) (.values.podAnnotations | default dict) | toJson }}
    spec:
      {{- include "tokenloom.podSettings" (dict "root" $root "values" .values "user" 10001) | nindent 6 }}
      {{- if not .values.topologySpreadConstraints }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- .selector | nindent 14 }}
      {{- end }}
      terminationGracePeriodSeconds: {{ add .lingerSeconds (.values.drainSeconds | default 0) 10 }}
      containers:
        - name: {{ .role }}
          image: {{ printf "%s-%s:%s" $v.image.repository .image (.values.imageTag | default $v.image.tag | default $root.Chart.AppVersion) | quote }}
          imagePullPolicy: {{ $v.image.pullPolicy }}
          command: [tokenloom, {{ .role }}]
          args:
            - {{ printf "--host=%s" $v.listenAddress | quote }}
            - --health-port=9401
            - --metrics-port=9400
            - --log-format=json
            - --log-level={{ $v.logLevel }}
            {{- if $v.internal.tlsSecret }}
            - --internal-tls-ca=/etc/tokenloom/internal-tls/ca.crt
            - --internal-tls-cert=/etc/tokenloom/internal-tls/tls.crt
            - --internal-tls-key=/etc/tokenloom/internal-tls/tls.key
            - {{ printf "--internal-tls-name=%s" $v.internal.tlsName | quote }}
            {{- end }}
            {{- concat .args .values.args | toYaml | nindent 12 }}
          env:
            {{- if .values.gpus }}
            - {name: TRITON_CACHE_DIR, value: /models/triton}
            {{- end }}
            {{- include "tokenloom.env" (list $root .role) | nindent 12 }}
          ports:
            {{- range $name, $port := merge (dict "metrics" 9400 "health" 9401) .ports }}
            - {name: {{ $name }}, containerPort: {{ $port }}}
            {{- end }}
          # A port of their own, since Kubernetes's gRPC probes speak no TLS.
          startupProbe:
            grpc: {port: 9401, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div .startupSeconds 2 }}
          readinessProbe:
            grpc: {port: 9401, service: readiness}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            grpc: {port: 9401, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
            terminationGracePeriodSeconds: 5 # What has hung cannot drain.
          {{- with .lingerSeconds }}
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ quote . }}]}
          {{- end }}
          resources: {{ toJson .values.resources }}
          {{- include "tokenloom.containerSecurity" . | nindent 10 }}
          volumeMounts:
            {{- range $path, $_ := $volumes }}
            - {name: {{ base $path }}, mountPath: {{ $path }}}
            {{- end }}
            {{- with $v.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        {{- range $path, $source := $volumes }}
        - {{ set $source "name" (base $path) | toJson }}
        {{- end }}
        {{- with $v.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "tokenloom.metadata" (list $root .name) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- .selector | nindent 6 }}
{{- end }}
