# Two servers behind one address. docs/reference/containers.md says how to start them.
services:
  pixserve:
    image: pixserve:cpu
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    command: [start, upscale-x2]
    environment:
      PIXSERVE_TOKEN: ${PIXSERVE_TOKEN:?Set PIXSERVE_TOKEN to a secret of your own}
      PIXSERVE_JOBS_DATABASE: postgresql://pixserve:${DATABASE_PASSWORD}@database/pixserve
      PIXSERVE_JOBS_DIR: /data/state/pixserve/jobs/8080
      PIXSERVE_METRICS_HOST: 0.0.0.0
      PIXSERVE_METRICS_PORT: "8082"
    deploy: {replicas: 2}
    depends_on: [database]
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

  database:
    image: postgres:17
    environment:
      POSTGRES_USER: pixserve
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:?Set DATABASE_PASSWORD to a secret in hexadecimal}
    volumes: ["database:/var/lib/postgresql/data"]
    restart: unless-stopped

  balancer:
    image: haproxy:3.2
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    restart: unless-stopped

volumes:
  data:
  database:
