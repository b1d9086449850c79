{{- if .Values.monitoring.prometheusOperator }}
{{- $labels := merge (include "kvatlas.labels" . | fromYaml) .Values.monitoring.labels }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "kvatlas.name" . }}
  labels: {{ toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{ include "kvatlas.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: api
      authorization:
        credentials: { name: {{ include "kvatlas.tokenSecret" . | quote }}, key: token }
    {{- if eq .Values.mode "sidecar" }}
    - { port: statistics, path: /stats/prometheus }
    {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "kvatlas.name" . }}
  labels: {{ toYaml $labels | nindent 4 }}
spec: {{ .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kvatlas.name" . }}-dashboard
  labels: {{ include "kvatlas.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  kvatlas.json: |{{ .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
