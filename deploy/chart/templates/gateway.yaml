{{- if eq .Values.mode "sidecar" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kvatlas.name" . }}-envoy
  labels: {{ include "kvatlas.labels" . | nindent 4 }}
data:
  {{- $everywhere := ternary "address: \"::\", ipv4_compat: true," "address: 0.0.0.0," .Values.ipv6 }}
  envoy.yaml: |{{ .Files.Get "files/envoy.yaml" | replace "address: 0.0.0.0," $everywhere | nindent 4 }}
---
# A Service of its own, so that opening it to the world does not open the API.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kvatlas.name" . }}-gateway
  labels: {{ include "kvatlas.labels" . | nindent 4 }}
spec:
  type: {{ .Values.envoy.serviceType }}
  selector: {{ include "kvatlas.selector" . | nindent 4 }}
  ports:
    - { name: http, port: 80, targetPort: gateway }
{{- end }}
