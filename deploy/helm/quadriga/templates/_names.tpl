{{/* Certificates name the coordinators' Services, so names depend only on the release's name. */}}
{{- define "quadriga.coordinatorAddresses" -}}
{{- range $index := until (int .Values.coordinator.replicas) -}}
{{ if $index }},{{ end }}{{ $.Release.Name }}-coordinator-{{ $index }}:7460
{{- end -}}
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "quadriga.selector" -}}
app.kubernetes.io/name: quadriga
app.kubernetes.io/instance: {{ (index . 0).Release.Name }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{/* Takes the root, a component, and what follows the release's name. */}}
{{- define "quadriga.metadata" -}}
{{- $root := index . 0 -}}
name: {{ $root.Release.Name }}-{{ index . 2 }}
namespace: {{ $root.Release.Namespace }}
labels:
  {{- include "quadriga.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{/* Takes the root and what follows "quadriga-" in an image's name. */}}
{{- define "quadriga.image" -}}
{{- $root := index . 0 -}}
{{- with $root.Values.images.registry }}{{ trimSuffix "/" . }}/{{ end -}}
quadriga-{{ index . 1 }}:{{ $root.Values.images.tag | default $root.Chart.AppVersion }}
{{- end }}

{{/* The number of hosts in one slice of a pool's `tpu`. */}}
{{- define "quadriga.sliceHosts" -}}
{{- $chips := 1 -}}
{{- range splitList "x" .topology }}{{ $chips = mul $chips (atoi .) }}{{ end -}}
{{- if mod $chips .chipsPerHost -}}
{{- fail (printf "tpu.topology %s has %d chips, which hosts of %d do not make up. Set tpu.chipsPerHost to the number in the machine type's name, as 4 for ct6e-standard-4t." .topology $chips (int .chipsPerHost)) -}}
{{- end -}}
{{- div $chips .chipsPerHost -}}
{{- end }}
