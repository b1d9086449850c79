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

{{- /* Takes what is to be merged into it. */ -}}
{{- define "kvatlas.confinement" -}}
{{- $own := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) -}}
{{- mergeOverwrite $own . | toJson -}}
{{- end -}}

{{- /* Empty if the proxy is off. */ -}}
{{- define "kvatlas.proxyPort" -}}
{{- with .Values.settings.proxy_listen }}{{ regexFind "[0-9]+$" (toString .) }}{{ else }}{{ if eq .Values.mode "proxy" }}8000{{ end }}{{ end -}}
{{- end -}}

{{- define "kvatlas.drainSeconds" -}}
{{- (get .Values (get (dict "sidecar" "envoy" "proxy" "proxy" "standalone" "picker") .Values.mode)).drainSeconds | int -}}
{{- end -}}

{{- /* Refuses the values that would not work, or would do nothing. */ -}}
{{- define "kvatlas.check" -}}
{{- if not .Values.gateway -}}
{{- fail "--reuse-values hides this chart's new defaults; upgrade with --reset-then-reuse-values" -}}
{{- end -}}
{{- if and (eq .Values.mode "sidecar") (eq (include "kvatlas.proxyPort" .) "8000") -}}
{{- fail "Envoy has port 8000; for kvatlas's own proxy set mode=proxy, or give settings.proxy_listen another port" -}}
{{- end -}}
{{- if and .Values.settings.drain_timeout (not .Values.terminationGracePeriodSeconds) -}}
{{- fail "the pod's grace period does not follow settings.drain_timeout; set the mode's drainSeconds, or terminationGracePeriodSeconds" -}}
{{- end -}}
{{- range $key := list "resume" "max_attempts" "retry_budget" "answer_timeout" "stall_timeout" "proxy_keys" "access_log" "reveal_hits" "warm_prefill" -}}
{{- if and (get $.Values.settings $key) (not (include "kvatlas.proxyPort" $)) -}}
{{- fail (printf "settings.%s is a setting of kvatlas's own proxy; set mode=proxy" $key) -}}
{{- end -}}
{{- end -}}
{{- if and .Values.gateway.tlsSecret (eq .Values.mode "standalone") -}}
{{- fail "gateway.tlsSecret needs mode=sidecar or mode=proxy; picker.tlsSecret is for the picker" -}}
{{- end -}}
{{- range $key, $_ := include "kvatlas.selector" . | fromYaml -}}
{{- if hasKey $.Values.podLabels $key }}{{ fail (printf "podLabels cannot change %s, by which the chart finds its pods" $key) }}{{ end -}}
{{- end -}}
{{- end -}}
