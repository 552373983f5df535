{{- $own := .Values.coordinator }}
{{- $pod := dict "root" . "role" "coordinator" "own" $own }}
{{- $selector := include "quadriga.selector" (list . "coordinator") }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "quadriga.metadata" (list . "coordinator" "coordinator") | nindent 2 }}
spec:
  replicas: {{ $own.replicas }}
  serviceName: {{ .Release.Name }}-coordinators
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
      annotations: {{ $own.podAnnotations | default dict | toJson }}
    spec:
      {{- include "quadriga.pod" $pod | nindent 6 }}
      nodeSelector: {{ $own.nodeSelector | default dict | toJson }}
      tolerations: {{ $own.tolerations | default list | toJson }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- $selector | nindent 20 }}
      containers:
        - {{- include "quadriga.container" $pod | nindent 10 }}
          image: {{ $own.image | default (include "quadriga.image" (list . "coordinator")) | quote }}
          # These follow the arguments of the image's entry point.
          args:
            - --checkpoints
            - {{ .Values.checkpoints.bucket | default "/checkpoints" | quote }}
            {{- range $own.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: QUADRIGA_CREDENTIALS, value: /etc/quadriga}
            {{- with .Values.database.secret }}
            - name: QUADRIGA_DATABASE
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: {{ quote $.Values.database.key }}}
            {{- end }}
            {{- range $own.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 7460}
            - {name: https, containerPort: 7461}
          resources: {{ toJson $own.resources }}
      volumes:
        {{- include "quadriga.volumes" $pod | nindent 8 }}
  {{- if .Values.database.secret }}
        - {name: state, emptyDir: {}}
  {{- else }}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.database.sqlite.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.database.sqlite.size }}}
  {{- end }}
---
# The StatefulSet's headless Service, through which Prometheus finds the pods.
apiVersion: v1
kind: Service
metadata:
  {{- include "quadriga.metadata" (list . "coordinator" "coordinators") | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: metrics, port: 7461, targetPort: https}
{{- range $index := until (int $own.replicas) }}
---
# One Service per coordinator, since agents and clients look for the leader themselves. A shared
# Service would pin half of the connections to the standby.
apiVersion: v1
kind: Service
metadata:
  {{- include "quadriga.metadata" (list $ "coordinator" (print "coordinator-" $index)) | nindent 2 }}
  annotations: {{ toJson $own.service.annotations }}
spec:
  type: {{ $own.service.type }}
  # A pod can become the leader before its first probe.
  publishNotReadyAddresses: true
  selector:
    statefulset.kubernetes.io/pod-name: {{ $.Release.Name }}-coordinator-{{ $index }}
  ports:
    - {name: grpc, port: 7460, targetPort: grpc, appProtocol: tcp}
    - {name: https, port: 7461, targetPort: https}
{{- end }}
{{- if gt (int $own.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "quadriga.metadata" (list . "coordinator" "coordinator") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $selector | nindent 6 }}
{{- end }}
