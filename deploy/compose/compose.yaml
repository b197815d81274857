# Retinue's five services on one machine, with PostgreSQL for state and Phoenix for traces.
# Run ./init.sh once to write the secrets. docs/deploy-compose.md is the manual.

x-confined: &confined
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: { max-size: 10m, max-file: "3" }

x-retinue: &retinue
  <<: *confined
  image: ${RETINUE_IMAGE_NAME:-retinue:0.1.0}
  healthcheck:
    test: [CMD, retinue, health]
    interval: 3s
    # A store listens only once it has migrated the database.
    start_period: 5m
  # Model calls and tools that are under way get 130 seconds (--drain).
  stop_grace_period: 150s
  volumes: ["./config:/etc/retinue:ro"]
  # Also makes the store the last of them to stop.
  depends_on: [store]

x-environment: &environment
  RETINUE_CONFIG: /etc/retinue/retinue.yaml
  RETINUE_STORE: http://store:7700
  RETINUE_MESH_TOKEN: ${RETINUE_MESH_TOKEN:?run ./init.sh}
  RETINUE_METRICS_TOKEN: ${RETINUE_METRICS_TOKEN:?run ./init.sh}
  RETINUE_LOG_FORMAT: json

# For the two roles that run agents. A variable without a value is passed on only if it is set.
x-agent-environment: &agent-environment
  <<: *environment
  RETINUE_MODEL:
  RETINUE_SLOTS:
  OPENAI_API_KEY:
  ANTHROPIC_API_KEY:
  # Phoenix takes no metrics, so the endpoint is for traces alone.
  OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: http://phoenix:6006/v1/traces

services:
  gateway:
    <<: *retinue
    command: [serve, --role, gateway]
    environment:
      <<: *environment
      RETINUE_ORCHESTRATOR: http://orchestrator:7700
      RETINUE_APPROVALS: http://approvals:7700
      RETINUE_API_KEY: ${RETINUE_API_KEY:?run ./init.sh}
    ports: ["127.0.0.1:${GATEWAY_PORT:-7700}:7700"]
    depends_on: [store, orchestrator, approvals]

  orchestrator:
    <<: *retinue
    command: [serve, --role, orchestrator]
    environment: *agent-environment
    depends_on: [store, phoenix]

  worker:
    <<: *retinue
    command: [serve, --role, worker]
    environment: *agent-environment
    depends_on: [store, phoenix]
    deploy:
      replicas: ${WORKERS:-3}

  approvals:
    <<: *retinue
    command: [serve, --role, approvals]
    environment: *environment

  store:
    <<: *retinue
    command: [serve, --role, store]
    environment:
      <<: *environment
      # In plain text, on a network that only these two share.
      RETINUE_DATABASE: postgres://retinue:${POSTGRES_PASSWORD:?run ./init.sh}@postgres/retinue?sslmode=disable
      RETINUE_RETAIN:
    networks: [default, database]
    depends_on:
      postgres: { condition: service_healthy }

  postgres:
    <<: *confined
    image: ${POSTGRES_IMAGE:-postgres:17-bookworm}
    # As root, the image's entry point would need capabilities to become this user.
    user: postgres
    environment:
      POSTGRES_USER: retinue
      POSTGRES_DB: retinue
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run ./init.sh}
    tmpfs: [/tmp, /var/run/postgresql]
    shm_size: 256m
    volumes: ["postgres:/var/lib/postgresql/data"]
    networks: [database]
    healthcheck:
      # Over TCP, because the server that sets up a new database listens only on a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, retinue]
      interval: 2s
      start_period: 1m

  phoenix:
    <<: *confined
    image: ${PHOENIX_IMAGE:-arizephoenix/phoenix:version-20.26.1}
    environment:
      PHOENIX_WORKING_DIR: /data
      PHOENIX_TELEMETRY_ENABLED: "false"
      PHOENIX_ALLOW_EXTERNAL_RESOURCES: "false"
      PHOENIX_DISABLE_AGENT_ASSISTANT: "true"
      PHOENIX_AGENTS_DISABLE_BASH: "true"
    volumes: ["phoenix:/data"]
    ports: ["127.0.0.1:${PHOENIX_UI_PORT:-6006}:6006"]

networks:
  database:
    internal: true

volumes:
  postgres:
  phoenix:
