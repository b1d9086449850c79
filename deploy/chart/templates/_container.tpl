{{- define "kvatlas.container" -}}
{{- $isSidecar := eq .Values.mode "sidecar" -}}
{{- $isProxy := eq .Values.mode "proxy" -}}
{{- $hasTls := and (not $isSidecar) (ternary .Values.gateway.tlsSecret .Values.picker.tlsSecret $isProxy) -}}
{{- $any := ternary "[::]" "0.0.0.0" .Values.ipv6 -}}
{{- $settings := dict "listen" (print $any ":8080") -}}
{{- if $isProxy }}{{ $_ := set $settings "proxy_listen" (print $any ":8000") -}}
{{- else }}{{ $_ := set $settings "ext_proc_listen" (print (ternary "127.0.0.1" $any $isSidecar) ":9002") }}{{ end -}}
{{- $_ := set $settings "peer" (printf "http://%s-peers.%s.svc:8080" (include "kvatlas.name" .) .Release.Namespace) -}}
{{- /* Both fit the pod's grace period. A sidecar is stopped only after its Envoy. */ -}}
{{- $_ := merge $settings (dict "shutdown_delay" (ternary "0s" "5s" $isSidecar) "drain_timeout" (printf "%ds" (ternary 20 (include "kvatlas.drainSeconds" . | int) $isSidecar))) -}}
{{- range $key, $value := .Values.discovery }}{{ if $value }}{{ $_ := set $settings (print "kube_" $key) $value }}{{ end }}{{ end -}}
{{- if .Values.storeSecret }}{{ $_ := set $settings "store_channel" (printf "%s/%s" .Release.Namespace .Release.Name) }}{{ end -}}
{{- $tls := ternary "proxy_tls" "ext_proc" $isProxy -}}
{{- if $hasTls }}{{ $_ := merge $settings (dict (print $tls "_cert") "/tls/tls.crt" (print $tls "_key") "/tls/tls.key") }}{{ end -}}
{{- range $key, $value := .Values.settings }}{{ $_ := set $settings $key $value }}{{ end -}}
name: kvatlas
image: "{{ .Values.image.repository }}{{ with .Values.image.digest }}@{{ . }}{{ else }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ end }}"
{{- with .Values.image.pullPolicy }}
imagePullPolicy: {{ . }}
{{- end }}
args:
  - serve
  {{- range $key, $value := $settings }}
  {{- range without (ternary $value (list $value) (kindIs "slice" $value)) nil }}
  {{- /* Helm would write a large number with an exponent. */}}
  - {{ printf "--%s=%s" (replace "_" "-" $key) (ternary (toJson .) (toString .) (kindIs "float64" .)) | quote }}
  {{- end }}
  {{- end }}
env:
  - name: KVATLAS_TOKEN
    valueFrom: { secretKeyRef: { name: {{ include "kvatlas.tokenSecret" . | quote }}, key: token } }
  {{- with .Values.storeSecret }}
  - name: KVATLAS_STORE
    valueFrom: { secretKeyRef: { name: {{ quote . }}, key: url } }
  {{- end }}
  - { name: HF_HOME, value: /cache }
  {{- with .Values.env }}{{ toYaml . | nindent 2 }}{{ end }}
ports:
  - { name: api, containerPort: 8080 }
  {{- if eq .Values.mode "standalone" }}
  - { name: picker, containerPort: 9002 }
  {{- end }}
  {{- with include "kvatlas.proxyPort" . }}
  - { name: proxy, containerPort: {{ . }} }
  {{- end }}
readinessProbe:
  httpGet: { path: /readyz, port: api }
  periodSeconds: 2
livenessProbe:
  httpGet: { path: /healthz, port: api }
  timeoutSeconds: 5
{{- if $isSidecar }}
# So it starts before Envoy, and stops after it.
restartPolicy: Always
{{- end }}
resources: {{ toYaml .Values.resources | nindent 2 }}
securityContext: {{ include "kvatlas.confinement" .Values.securityContext }}
volumeMounts:
  - { name: cache, mountPath: /cache }
  {{- if $hasTls }}
  - { name: tls, mountPath: /tls, readOnly: true }
  {{- end }}
  {{- with .Values.volumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end -}}
