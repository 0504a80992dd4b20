{{- with .Values.prefixCache }}
{{- if and .existingClaim (not .gibibytes) }}
{{- fail "prefixCache.existingClaim needs prefixCache.gibibytes, to say how much of it to fill" }}
{{- end }}
{{- if and .gibibytes (not .existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "tokenloom.metadata" (list $ "prefixes") | nindent 2 }}
spec:
  accessModes: {{ toJson .accessModes }}
  {{- with .storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ int .gibibytes }}Gi
{{- end }}
{{- end }}
