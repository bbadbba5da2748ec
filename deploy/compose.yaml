# API_KEY=choose-one docker compose -f deploy/compose.yaml up --build
name: tokenwire

services:
  gateway:
    build: { context: .., target: gateway }
    command: ["--upstream", "http://engine:8080"]
    environment:
      TOKENWIRE_API_KEY: ${API_KEY:?Set API_KEY to the key that clients will send}
      TOKENWIRE_UPSTREAM_API_KEY: ${API_KEY}
      TOKENWIRE_METRICS_PORT: "9090"
      HF_TOKEN: ${HF_TOKEN:-}
    # Metrics need no key on their own port, so it is open only to the other services.
    ports: ["127.0.0.1:8080:8080"]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    stop_grace_period: 70s
    depends_on: [engine]
    restart: unless-stopped

  engine:
    build: { context: .., target: engine }
    command: ["${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    environment:
      TOKENWIRE_API_KEY: ${API_KEY}
      TOKENWIRE_METRICS_PORT: "9090"
      HF_TOKEN: ${HF_TOKEN:-}
    volumes: ["models:/root/.cache/huggingface"]
    shm_size: 8gb
    stop_grace_period: 70s
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

volumes:
  models:
