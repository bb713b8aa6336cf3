version: 1
port: 8123
token_file: tokens.yaml
cors_origins: [https://app.example.com]
drain-seconds: 7
jobs_dir: jobs
log_format: json

models:
  upscale: upscale-x2
  chain: chain.yaml
  dim:
    model: net.pt
    model_file: net.py
    extra_files: [gain.txt]
    range: 0..1
    max_side: 16
    workers: 2
