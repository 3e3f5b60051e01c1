---
# Two nodes behind HAProxy, on one Postgres and one Redis. The secrets come from a .env file in
# this directory: see docs/deploy.md.
name: carom

x-node: &node
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  environment:
    CAROM_API_KEY: ${CAROM_API_KEY:?set it in .env}
    CAROM_BASE_URL: ${CAROM_BASE_URL:-http://localhost:8080}
    CAROM_DATABASE: postgres://carom:${POSTGRES_PASSWORD:?set it in .env}@postgres/carom
    CAROM_REDIS: redis://:${REDIS_PASSWORD:?set it in .env}@redis
    # Only HAProxy. Clients can appear to come from the network's gateway.
    CAROM_TRUSTED_PROXY: 172.29.80.10
  depends_on:
    postgres: {condition: service_healthy}
    redis: {condition: service_healthy}
  read_only: true
  cap_drop: [ALL]
  restart: unless-stopped
  stop_grace_period: 40s

services:
  node1:
    <<: *node
    volumes: [node1:/data]
    networks:
      default: {ipv4_address: 172.29.80.11}

  node2:
    <<: *node
    volumes: [node2:/data]
    networks:
      default: {ipv4_address: 172.29.80.12}

  haproxy:
    image: haproxy:3.4-alpine
    environment:
      PROXY_LISTEN: ":8080"
      PROXY_NODE_1: 172.29.80.11:8080
      PROXY_NODE_2: 172.29.80.12:8080
    ports: ["${PUBLISH:-127.0.0.1:8080}:8080"]
    volumes: [./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro]
    networks:
      default: {ipv4_address: 172.29.80.10}
    depends_on:
      node1: {condition: service_healthy}
      node2: {condition: service_healthy}
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8080/readyz"]
      interval: 5s
    restart: unless-stopped

  postgres:
    image: postgres:19
    environment:
      POSTGRES_USER: carom
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: [postgres:/var/lib/postgresql]
    healthcheck:
      # Over TCP, because the image's first start runs a temporary server on the Unix socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, carom]
      interval: 2s
      retries: 30
    restart: unless-stopped

  # Only a cache, so it keeps nothing on disk.
  redis:
    image: redis:8.12-alpine
    command: >-
      redis-server --save "" --maxmemory 512mb --maxmemory-policy allkeys-lru
      --requirepass "${REDIS_PASSWORD:?set it in .env}"
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 2s
      retries: 30
    restart: unless-stopped

networks:
  default:
    ipam:
      config:
        - {subnet: 172.29.80.0/24, ip_range: 172.29.80.128/25}

volumes:
  node1:
  node2:
  postgres:
