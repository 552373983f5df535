# Quadriga on one host with NVIDIA GPUs, secured, with its dashboards; see docs/operator/deploy.md.
#   deploy/secure.sh
#   docker compose -f deploy/compose.yaml up --build --detach
# Without GPUs, add: -f deploy/compose.cpu.yaml
name: quadriga

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# Fail if the folder is missing: Docker would otherwise create it, owned by root.
x-credentials: &credentials
  type: bind
  target: /etc/quadriga
  read_only: true
  bind: {create_host_path: false}

x-checkpoints: &checkpoints ${QUADRIGA_SHARED_FOLDER:-checkpoints}:/checkpoints
x-bucket-keys: &bucket-keys {path: credentials/bucket.env, required: false}

services:
  postgres:
    <<: *confined
    image: postgres:17.6-bookworm
    user: postgres
    env_file: credentials/postgres.env
    environment:
      POSTGRES_USER: quadriga
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=quadriga]
      interval: 5s
      start_period: 60s
    volumes:
      - postgres:/var/lib/postgresql/data
    networks: [database]

  coordinator:
    <<: *confined
    image: quadriga-coordinator
    pull_policy: build
    build: {context: .., target: coordinator}
    # Add options for fair shares and quotas here, as in: --half-life-hours, "72"
    command: [--checkpoints, "${QUADRIGA_BUCKET:-/checkpoints}"]
    env_file: [credentials/coordinator.env, *bucket-keys]
    environment:
      QUADRIGA_CREDENTIALS: /etc/quadriga
      QUADRIGA_DATABASE: postgresql://quadriga@postgres:5432/quadriga
    ports:
      - ${QUADRIGA_BIND:-127.0.0.1}:7460:7460
      - ${QUADRIGA_BIND:-127.0.0.1}:7461:7461
    volumes:
      - {<<: *credentials, source: ./credentials/coordinator}
      - *checkpoints
    networks: [database, training]
    depends_on:
      postgres: {condition: service_healthy}

  worker:
    <<: *confined
    image: quadriga-worker-cuda
    pull_policy: build
    build:
      context: ..
      target: worker
      args: {EXTRAS: cuda13}
    command: [--coordinator, "coordinator:7460", --grace-seconds, "120"]
    # Longer than --grace-seconds, so that the agent can then kill trainers and send their events.
    stop_grace_period: 150s
    env_file: [*bucket-keys]
    environment:
      QUADRIGA_CREDENTIALS: /etc/quadriga
      # With this, a worker that finds no GPU fails instead of offering its CPUs.
      JAX_PLATFORMS: cuda,cpu
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    # NCCL needs shared and pinned memory.
    shm_size: 8gb
    ulimits: {memlock: -1}
    volumes:
      - {<<: *credentials, source: ./credentials/worker}
      - worker:/var/lib/quadriga
      - *checkpoints
    networks: [training]
    # The coordinator must stop after the worker, to record the last checkpoint.
    depends_on: [coordinator]

  # Prometheus has no password, so its port is not published. Grafana shows its data and alerts.
  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    volumes:
      - {<<: *credentials, source: ./credentials/viewer}
      - ./prometheus/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./prometheus/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    networks: [monitoring, training]
    depends_on: [coordinator]

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.0
    env_file: credentials/grafana.env
    environment:
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/cluster.json
    # Grafana has no TLS, so it stays on loopback whatever QUADRIGA_BIND says.
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    networks: [monitoring]
    depends_on: [prometheus]

# Jobs run in `training`, out of reach of the database and Grafana.
networks:
  database: {internal: true}
  monitoring:
  training:

volumes:
  checkpoints:
  grafana:
  postgres:
  prometheus:
  worker:
