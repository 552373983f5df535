{{/*
What the pods of coordinators and workers share. Each takes a dict of:
  root    the chart's root
  role    coordinator or worker
  own     the values of the coordinator or of a pool
*/}}

{{- define "quadriga.pod" -}}
serviceAccountName: {{ .root.Release.Name }}-{{ .role }}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  # The default policy would change the group of every checkpoint file at each start.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .root.Values.images.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with pick .own "priorityClassName" "runtimeClassName" }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "quadriga.container" -}}
{{- $healthz := "httpGet: {path: /healthz, port: https, scheme: HTTPS}" -}}
{{- $restricted := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) -}}
name: {{ .role }}
imagePullPolicy: {{ .root.Values.images.pullPolicy }}
securityContext: {{ .own.securityContext | default $restricted | toJson }}
{{- with .own.envFrom }}
envFrom: {{ toJson . }}
{{- end }}
# An agent may take three minutes to find its devices, and serves nothing until then.
startupProbe:
  {{ $healthz }}
  periodSeconds: 2
  timeoutSeconds: 15
  failureThreshold: 120
livenessProbe:
  {{ $healthz }}
  timeoutSeconds: 15
  failureThreshold: 6
# Not /readyz, which a standby fails: a rollout would wait for it for ever.
readinessProbe:
  {{ $healthz }}
  timeoutSeconds: 15
volumeMounts:
  - {name: state, mountPath: /var/lib/quadriga}
  - {name: tmp, mountPath: /tmp}
  - {name: credentials, mountPath: /etc/quadriga, readOnly: true}
  {{- if not .root.Values.checkpoints.bucket }}
  - {name: checkpoints, mountPath: /checkpoints}
  {{- end }}
  {{- if eq .role "worker" }}
  - {name: shared-memory, mountPath: /dev/shm}
  {{- end }}
  {{- range .own.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "quadriga.volumes" -}}
{{- $checkpoints := .root.Values.checkpoints -}}
- {name: tmp, emptyDir: {}}
- name: credentials
  secret:
    secretName: {{ get .root.Values.credentials .role | quote }}
    defaultMode: 0440
{{- if not $checkpoints.bucket }}
- name: checkpoints
  persistentVolumeClaim:
    claimName: {{ $checkpoints.existingClaim | default (print .root.Release.Name "-checkpoints") | quote }}
{{- end }}
{{- range .own.volumes }}
- {{ toJson . }}
{{- end }}
{{- end }}
