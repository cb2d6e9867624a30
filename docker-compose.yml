# The demo in containers: `trainer` and `serve` are on different networks, joined by `gateway`.
#
#   export TENSORWAY_TOKEN=$(openssl rand -hex 16)
#   docker compose run --rm submit
#   docker compose down
#
# For GPU machines, see "Compose" in docs/deployment.md.
name: tensorway

x-tensorway: &tensorway
  build: .
  init: true
  environment: &environment
    TENSORWAY_TOKEN: ${TENSORWAY_TOKEN:-}
    TENSORWAY_METRICS_TOKEN: ${TENSORWAY_METRICS_TOKEN:-}
    TENSORWAY_COORDINATOR: coordinator:7450
  volumes:
    - ./examples:/examples:ro
    - data:/data
    - models:/var/cache/huggingface

# Docker may set http_proxy in every container, so the check turns proxies off.
x-health: &health
  test:
    - CMD
    - python
    - -c
    - >-
      import urllib.request as r;
      r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:7451/healthz')
  interval: 2s
  timeout: 5s
  retries: 5
  start_period: 60s

x-agent: &agent
  <<: *tensorway
  restart: unless-stopped
  healthcheck: *health
  depends_on:
    coordinator: {condition: service_healthy}

services:
  coordinator:
    <<: *tensorway
    command: >-
      coordinator --listen 0.0.0.0:7450 --http 127.0.0.1:7451
      --cluster /examples/compose-cluster.yaml
    restart: unless-stopped
    healthcheck: *health
    networks: [east, west]

  trainer:
    <<: *agent
    command: agent --name trainer --data-dir /data --http 127.0.0.1:7451
    networks:
      east: {ipv4_address: 10.201.1.10}

  gateway:
    <<: *agent
    command: agent --name gateway --data-dir /data --http 127.0.0.1:7451
    networks:
      east: {ipv4_address: 10.201.1.11}
      west: {ipv4_address: 10.201.2.11}

  serve:
    <<: *agent
    command: agent --name serve --data-dir /data --http 127.0.0.1:7451
    networks:
      west: {ipv4_address: 10.201.2.12}

  submit:
    <<: *tensorway
    command: submit /examples/job.yaml --repeat 3 --verify
    networks: [east]
    depends_on:
      trainer: {condition: service_healthy}
      gateway: {condition: service_healthy}
      serve: {condition: service_healthy}

  # The `gpu` profile uses the machines' own network. Run `gpu-coordinator` on one machine, and
  # `gpu-agent` or `rdma-agent` on each.
  gpu-coordinator:
    <<: *tensorway
    profiles: [gpu]
    command: coordinator --listen 0.0.0.0:7450 --http 0.0.0.0:7452
    restart: unless-stopped
    network_mode: host
    healthcheck:
      <<: *health
      test:
        - CMD
        - python
        - -c
        - >-
          import urllib.request as r;
          r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:7452/healthz')

  # This agent is named after the machine's host name, and finds all of its GPUs.
  gpu-agent: &gpu-agent
    <<: *tensorway
    profiles: [gpu]
    build:
      context: .
      args: {EXTRAS: "hf,${TENSORWAY_CUDA:-cuda13}"}
    command: agent --require-gpu --data-dir /data --http 0.0.0.0:7451
    environment:
      <<: *environment
      TENSORWAY_COORDINATOR: ${TENSORWAY_COORDINATOR:-127.0.0.1:7450}
    restart: unless-stopped
    healthcheck: *health
    network_mode: host
    # CUDA IPC needs the agent and its clients to share the IPC and PID namespaces.
    ipc: host
    pid: host
    # RDMA locks memory. The capability IPC_LOCK would not do, because only root keeps it.
    ulimits: {memlock: -1}
    volumes:
      - data:/data
      - models:/var/cache/huggingface
      - socket:/run/tensorway
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  # The same agent, for a machine with InfiniBand or RoCE.
  rdma-agent:
    <<: *gpu-agent
    profiles: [rdma]
    command: agent --require-rdma --data-dir /data --http 0.0.0.0:7451
    devices: [/dev/infiniband]

networks:
  east:
    ipam:
      config: [{subnet: 10.201.1.0/24, ip_range: 10.201.1.128/25}]
  west:
    ipam:
      config: [{subnet: 10.201.2.0/24, ip_range: 10.201.2.128/25}]

volumes:
  data:
  models:
  socket:
