{{/*
A StatefulSet of workers: a whole pool, or one multi-host TPU slice of it. Takes a dict of:
  root, pool    the chart's root and the pool's values
  set, pods     the set's name within the release, and its size
  isSlice       whether its pods are the hosts of one slice
*/}}
{{- define "quadriga.workerSet" -}}
{{- $root := .root }}
{{- $pool := .pool }}
{{- $name := print $root.Release.Name "-" .set }}
{{- if gt (len $name) 52 }}
{{- fail (printf "%s is longer than the 52 characters of a StatefulSet's name. Shorten the pool's name or the release's." $name) }}
{{- end }}
{{- $pod := dict "root" $root "role" "worker" "own" $pool }}
{{- $selector := printf "%s\nquadriga/worker-set: %q" (include "quadriga.selector" (list $root "worker")) $name }}
{{- $devices := include "quadriga.devices" $pool | fromYaml }}
{{- $graceSeconds := int (dig "graceSeconds" 120 $pool) -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "quadriga.metadata" (list $root "worker" .set) | nindent 2 }}
spec:
  replicas: {{ .pods }}
  serviceName: {{ $root.Release.Name }}-workers
  podManagementPolicy: Parallel
  updateStrategy: {type: {{ $pool.updateStrategy | default "OnDelete" }}}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
        quadriga/pool: {{ quote $pool.name }}
      annotations: {{ $pool.podAnnotations | default dict | toJson }}
    spec:
      {{- include "quadriga.pod" $pod | nindent 6 }}
      # Longer than --grace-seconds, so that the agent can then kill trainers and send their events.
      terminationGracePeriodSeconds: {{ add $graceSeconds 30 }}
      nodeSelector: {{ merge dict $devices.nodeSelector ($pool.nodeSelector | default dict) | toJson }}
      tolerations: {{ concat $devices.tolerations ($pool.tolerations | default list) | toJson }}
      {{- if .isSlice }}
      affinity: {{- include "quadriga.sliceAffinity" $name | nindent 8 }}
      {{- end }}
      containers:
        - {{- include "quadriga.container" $pod | nindent 10 }}
          image: {{ $pool.image | default (include "quadriga.image" (list $root $devices.image)) | quote }}
          # These follow the arguments of the image's entry point.
          args:
            - --coordinator={{ include "quadriga.coordinatorAddresses" $root }}
            - --id=$(POD_NAME)
            - --host=$(POD_IP)
            - --grace-seconds={{ $graceSeconds }}
            {{- range $key, $value := merge dict ($pool.labels | default dict) (dict "pool" $pool.name) }}
            - {{ print "--label=" $key "=" $value | replace "$" "$$" | quote }}
            {{- end }}
            {{- range $variable, $_ := $pool.jobSecrets }}
            - --secret={{ $variable }}
            {{- end }}
            {{- range concat $devices.args ($pool.extraArgs | default list) }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: QUADRIGA_CREDENTIALS, value: /etc/quadriga}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            # With this, a pod that finds no accelerator fails instead of offering its CPUs.
            - {name: JAX_PLATFORMS, value: {{ quote $devices.platforms }}}
            {{- if .isSlice }}
            {{- include "quadriga.sliceVariables" (list $root $name .pods) | nindent 12 }}
            {{- end }}
            {{- range $variable, $source := $pool.jobSecrets }}
            - {name: {{ quote $variable }}, valueFrom: {secretKeyRef: {{ toJson $source }}}}
            {{- end }}
            {{- range $pool.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: https, containerPort: 7462}
            {{- if $pool.tpu }}
            - {name: tpu, containerPort: 8471}
            - {name: tpu-metrics, containerPort: 8431}
            {{- end }}
          resources: {{ mergeOverwrite $devices.resources ($pool.resources | default dict) | toJson }}
      volumes:
        {{- include "quadriga.volumes" $pod | nindent 8 }}
        - {name: state, emptyDir: {}}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: {{ $pool.sharedMemory | default "8Gi" | quote }}}
{{- end }}
