# The smallest cluster that trains: one coordinator with SQLite, and two workers on CPUs.
database: {secret: ""}
coordinator: {replicas: 1}

checkpoints:
  newClaim: {size: 10Gi}

pools:
  - name: cpu
    replicas: 2
    cpuDevices: 1
