# PIXSERVE_TOKEN=$(openssl rand -hex 32) docker compose -f docker/compose.yaml up
services:
  pixserve:
    image: pixserve:cpu
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    command: [start, upscale-x2]
    environment:
      PIXSERVE_TOKEN: ${PIXSERVE_TOKEN:?Set PIXSERVE_TOKEN to a secret of your own}
      PIXSERVE_METRICS_HOST: 0.0.0.0
      PIXSERVE_METRICS_PORT: "8082"
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["data:/data"]
    tmpfs: ["/tmp:exec"]  # workers load the kernels from there
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    init: true
    stop_grace_period: 35s
    restart: unless-stopped
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/ping')"]
      start_period: 10m

volumes:
  data:
