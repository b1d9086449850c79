{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "kvatlas.name" . }}
  labels: {{ include "kvatlas.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{ include "kvatlas.selector" . | nindent 6 }}
  policyTypes: [Ingress{{ if $policy.egress }}, Egress{{ end }}]
  ingress:
    # For warm starts.
    - ports: [{ port: 8080 }]
      from:
        - podSelector:
            matchLabels: {{ include "kvatlas.selector" . | nindent 14 }}
    - { ports: [{ port: 8080 }], from: {{ toJson $policy.api }} }
    {{- if eq .Values.mode "sidecar" }}
    - { ports: [{ port: 8000 }], from: {{ toJson $policy.gateway }} }
    - { ports: [{ port: 9902 }], from: {{ toJson $policy.api }} }
    {{- else if eq .Values.mode "proxy" }}
    - { ports: [{ port: {{ include "kvatlas.proxyPort" . }} }], from: {{ toJson $policy.gateway }} }
    {{- else }}
    - { ports: [{ port: 9002 }], from: {{ toJson $policy.picker }} }
    {{- end }}
    {{- with $policy.ingress }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- with $policy.egress }}
  egress: {{ toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
