apiVersion: v2
name: quadriga
description: A distributed training service for JAX
version: 0.1.0
appVersion: 0.1.0
# This version is needed for the pod-index label, and for TPUs without a privileged container.
kubeVersion: ">=1.28.0-0"
