{{- if include "tokenloom.bundledRedis" . }}
{{- $selector := include "tokenloom.roleSelector" (list . "redis") }}
# It holds nothing worth saving, and gateways push again whatever a restart loses.
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tokenloom.metadata" (list . "redis") | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate} # Two at once would split gateways from workers.
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- $selector | nindent 8 }}
    spec:
      {{- include "tokenloom.podSettings" (dict "root" . "values" .Values.redis "user" 999) | nindent 6 }}
      terminationGracePeriodSeconds: 5
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          command: [redis-server]
          args: [--bind, {{ quote .Values.listenAddress }}, --save, "", --requirepass, $(REDIS_PASSWORD)]
          env:
            {{- include "tokenloom.podIp" . | nindent 12 }}
            - name: REDIS_PASSWORD
              {{- include "tokenloom.fromSecret" (list . .Values.internal.existingSecret "redis-password") | nindent 14 }}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: 6379}
            periodSeconds: 2
          livenessProbe:
            tcpSocket: {port: 6379}
          resources: {{ toJson .Values.redis.resources }}
          {{- include "tokenloom.containerSecurity" . | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tokenloom.metadata" (list . "redis") | nindent 2 }}
spec:
  selector:
    {{- $selector | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}
