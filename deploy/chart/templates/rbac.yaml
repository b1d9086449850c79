apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "kvatlas.name" . }}
  labels: {{ include "kvatlas.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
{{- if include "kvatlas.discovers" . }}
{{- $namespace := .Values.discovery.namespace | default .Release.Namespace }}
{{- $role := printf "%s.%s" (include "kvatlas.name" .) .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $role }}
  namespace: {{ $namespace | quote }}
  labels: {{ include "kvatlas.labels" . | nindent 4 }}
rules:
  - { apiGroups: [""], resources: [pods], verbs: [list, watch] }
  {{- with .Values.discovery.pool }}
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    resourceNames: [{{ quote . }}]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $role }}
  namespace: {{ $namespace | quote }}
  labels: {{ include "kvatlas.labels" . | nindent 4 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $role }} }
subjects:
  - { kind: ServiceAccount, name: {{ include "kvatlas.name" . }}, namespace: {{ .Release.Namespace | quote }} }
{{- end }}
