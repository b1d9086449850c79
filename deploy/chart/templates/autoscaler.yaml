{{- with .Values.autoscaling }}
{{- if .enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "kvatlas.name" $ }}
  labels: {{ include "kvatlas.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ include "kvatlas.name" $ }} }
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: Resource
      resource: { name: cpu, target: { type: Utilization, averageUtilization: {{ .targetCPUUtilizationPercentage }} } }
    {{- with .metrics }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- with .behavior }}
  behavior: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}
