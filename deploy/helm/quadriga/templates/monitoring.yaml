{{- $prometheus := .Values.monitoring.prometheus }}
{{- if $prometheus.enabled }}
{{- $viewer := .Values.credentials.viewer }}
{{- /* Prometheus dials pods by address, so it is told a name that each certificate has. */}}
{{- range $role, $certified := dict "coordinator" "localhost" "worker" "quadriga-worker" }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "quadriga.metadata" (list $ $role $role) | nindent 2 }}
    {{- with $prometheus.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "quadriga.selector" (list $ $role) | nindent 6 }}
  endpoints:
    - port: metrics
      scheme: https
      interval: {{ $prometheus.interval }}
      authorization:
        credentials: {name: {{ quote $viewer }}, key: token}
      tlsConfig:
        serverName: {{ $certified }}
        ca:
          secret: {name: {{ quote $viewer }}, key: ca.crt}
      # The labels that the alerts and dashboards expect.
      relabelings:
        - {targetLabel: job, replacement: quadriga-{{ $role }}}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "quadriga.metadata" (list . "monitoring" "alerts") | nindent 2 }}
    {{- with $prometheus.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.grafana.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "quadriga.metadata" (list . "monitoring" "dashboards") | nindent 2 }}
    {{- with .Values.monitoring.grafana.labels }}{{ toYaml . | nindent 4 }}{{ end }}
# The file names are prefixed, since the sidecar puts all dashboards into one folder.
data:
  {{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
  quadriga-{{ base $path }}: {{ $.Files.Get $path | fromJson | toJson | quote }}
  {{- end }}
{{- end }}
