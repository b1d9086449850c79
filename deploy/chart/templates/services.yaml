{{- /* Helm renders this file first. */}}
{{- include "kvatlas.check" . }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kvatlas.name" . }}
  labels: {{ include "kvatlas.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  selector: {{ include "kvatlas.selector" . | nindent 4 }}
  ports:
    - { name: api, port: 8080 }
    {{- with and (ne .Values.mode "proxy") (include "kvatlas.proxyPort" .) }}
    - { name: proxy, port: {{ . }} }
    {{- end }}
    {{- if eq .Values.mode "standalone" }}
    - { name: picker, port: 9002, appProtocol: http2 }
    {{- end }}
---
# Its name has the address of each replica that is ready.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kvatlas.name" . }}-peers
  labels: {{ include "kvatlas.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{ include "kvatlas.selector" . | nindent 4 }}
  ports:
    - { name: api, port: 8080 }
