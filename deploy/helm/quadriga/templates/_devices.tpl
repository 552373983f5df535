{{/* The pod settings that a pool's kind of device needs. Takes the pool. */}}
{{- define "quadriga.devices" -}}
{{- if .gpus }}
image: worker-cuda
platforms: cuda,cpu
args: []
resources: {limits: {nvidia.com/gpu: {{ .gpus }}}}
nodeSelector: {}
tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
{{- else if .tpu }}
image: worker-tpu
platforms: tpu,cpu
args: []
resources: {limits: {google.com/tpu: {{ .tpu.chipsPerHost }}}}
nodeSelector:
  cloud.google.com/gke-tpu-accelerator: {{ quote .tpu.accelerator }}
  cloud.google.com/gke-tpu-topology: {{ quote .tpu.topology }}
tolerations: [{key: google.com/tpu, operator: Exists, effect: NoSchedule}]
{{- else }}
image: worker-cpu
platforms: cpu
# The agent would otherwise count the node's cores.
args: [--cpu-devices={{ .cpuDevices }}]
resources: {requests: {cpu: {{ quote .cpuDevices }}}}
nodeSelector: {}
tolerations: []
{{- end }}
{{- end }}

{{/* On GKE a multi-host slice is a node pool, which a StatefulSet must not share. Takes the set's name. */}}
{{- define "quadriga.sliceAffinity" -}}
podAffinity:
  requiredDuringSchedulingIgnoredDuringExecution:
    - topologyKey: cloud.google.com/gke-nodepool
      labelSelector:
        matchLabels: {quadriga/worker-set: {{ . }}}
podAntiAffinity:
  requiredDuringSchedulingIgnoredDuringExecution:
    - topologyKey: cloud.google.com/gke-nodepool
      labelSelector:
        matchExpressions:
          - {key: quadriga/worker-set, operator: Exists}
          - {key: quadriga/worker-set, operator: NotIn, values: [{{ . }}]}
{{- end }}

{{/*
What libtpu and the agent must know of a slice. GKE sets this for indexed Jobs, but not for
StatefulSets. Takes the root, the set's name and its number of hosts.
*/}}
{{- define "quadriga.sliceVariables" -}}
{{- $name := index . 1 }}
{{- $hosts := list }}
{{- range $index := until (index . 2) }}
{{- $hosts = append $hosts (printf "%s-%d.%s-workers" $name $index (first $).Release.Name) }}
{{- end -}}
- name: TPU_WORKER_ID
  valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
- {name: TPU_NAME, value: {{ $name }}}
- {name: TPU_WORKER_HOSTNAMES, value: "{{ join "," $hosts }}"}
- {name: TPU_PROCESS_ADDRESSES, value: "{{ join ":8471," $hosts }}:8471"}
- {name: TPU_PROCESS_PORT, value: "8471"}
{{- end }}
