{{- define "kvatlas.name" -}}
{{- ternary .Release.Name (printf "%s-kvatlas" .Release.Name) (contains "kvatlas" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{- define "kvatlas.selector" -}}
app.kubernetes.io/name: kvatlas
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "kvatlas.labels" -}}
{{ include "kvatlas.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "kvatlas.discovers" -}}
{{- or .Values.discovery.selector .Values.discovery.pool .Values.discovery.preset -}}
{{- end -}}

{{- define "kvatlas.tokenSecret" -}}
{{- .Values.tokenSecret | default (include "kvatlas.name" .) -}}
{{- end -}}

{{- define "kvatlas.confinement" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: { drop: [ALL] }
{{- end -}}
