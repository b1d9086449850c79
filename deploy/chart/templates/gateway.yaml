{{- if eq .Values.mode "sidecar" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kvatlas.name" . }}-envoy
  labels: {{ include "kvatlas.labels" . | nindent 4 }}
data:
  envoy.yaml: |{{ include "kvatlas.envoyConfig" . | nindent 4 }}
  {{- if .Values.gateway.tlsSecret }}
  certificate.yaml: |{{ .Files.Get "files/certificate.yaml" | nindent 4 }}
  {{- end }}
{{- end }}
{{- if ne .Values.mode "standalone" }}
---
# A Service of its own, so that opening it to the world does not open the API.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kvatlas.name" . }}-gateway
  labels: {{ include "kvatlas.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.gateway.annotations }}
spec:
  type: {{ .Values.gateway.serviceType | default .Values.envoy.serviceType }}
  selector: {{ include "kvatlas.selector" . | nindent 4 }}
  ports:
    {{- $target := ternary "proxy" "gateway" (eq .Values.mode "proxy") }}
    {{- if .Values.gateway.tlsSecret }}
    - { name: https, port: 443, targetPort: {{ $target }} }
    {{- else }}
    - { name: http, port: 80, targetPort: {{ $target }} }
    {{- end }}
{{- end }}
