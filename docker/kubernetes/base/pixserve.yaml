# The server file. See docs/reference/server-file.md.
version: 1
token_file: /etc/pixserve/secret/tokens.yaml
jobs_dir: /shared/jobs
jobs_max_mb: 15000
metrics_host: 0.0.0.0
metrics_port: 8082
log_format: json
models:
  upscale-x2: upscale-x2
