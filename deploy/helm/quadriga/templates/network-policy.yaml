{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $workers := dict "podSelector" (dict "matchLabels" (include "quadriga.selector" (list $ "worker") | fromYaml)) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "quadriga.metadata" (list $ "worker" "workers") | nindent 2 }}
spec:
  podSelector: {{ toJson $workers.podSelector }}
  policyTypes: [Ingress]
  ingress:
    # Every port, since jax.distributed, gloo and NCCL listen wherever the kernel lets them.
    # The collectives have no authentication, so this rule is all that protects them.
    - from: [{{ toJson $workers }}]
    - from: {{ toJson .scrapers }}
      ports: [{port: 7462}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "quadriga.metadata" (list $ "coordinator" "coordinators") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "quadriga.selector" (list $ "coordinator") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: [{{ toJson $workers }}]
      ports: [{port: 7460}]
    - from: {{ toJson .clients }}
      ports: [{port: 7460}, {port: 7461}]
    {{- with .scrapers }}
    - from: {{ toJson . }}
      ports: [{port: 7461}]
    {{- end }}
{{- end }}
{{- end }}
