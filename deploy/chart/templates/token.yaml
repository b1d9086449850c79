{{- if not .Values.tokenSecret }}
{{- /* An upgrade keeps it, or new replicas could not start from the old ones. */}}
{{- $existing := lookup "v1" "Secret" .Release.Namespace (include "kvatlas.name" .) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "kvatlas.name" . }}
  labels: {{ include "kvatlas.labels" . | nindent 4 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 32 | b64enc) $existing | quote }}
{{- end }}
