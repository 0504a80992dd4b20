# The service on one host, at 127.0.0.1:50051 (gRPC) and 127.0.0.1:8000 (HTTP).
#   docker compose -f deploy/compose.yaml up --build
#   docker compose -f deploy/compose.yaml --profile cuda up --build --scale worker=0
# MODEL chooses the model, and HF_TOKEN is passed on.
name: tokenloom

x-role: &role
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 35s # Past the 25 s that a role has to drain.
  environment:
    TOKENLOOM_MODEL: ${MODEL:-openai-community/gpt2}
    TOKENLOOM_REDIS_URL: redis://redis:6379
    TOKENLOOM_METRICS_PORT: "9400"
    HF_TOKEN: ${HF_TOKEN:-}
  volumes: ["models:/models", /tmp]
  depends_on: [redis]

services:
  redis:
    image: redis:8.2.1-alpine
    command: [redis-server, --save, ""]
    user: "999:999"
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]

  gateway:
    <<: *role
    build: {context: .., dockerfile: deploy/Dockerfile, target: gateway}
    command: [gateway, "--tokenizer=tokenizer:50052", --http-port=8000]
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:8000:8000", "127.0.0.1:9400:9400"]
    healthcheck:
      test: [CMD, tokenloom, status]
      start_period: 1m

  tokenizer:
    <<: *role
    build: {context: .., dockerfile: deploy/Dockerfile, target: tokenizer}

  worker:
    <<: *role
    build: {context: .., dockerfile: deploy/Dockerfile, target: worker-cpu}

  worker-cuda:
    <<: *role
    build: {context: .., dockerfile: deploy/Dockerfile, target: worker-cuda}
    profiles: [cuda]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

volumes:
  models:
