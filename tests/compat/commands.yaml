# The settings' defaults and the commands' flags, as the manuals of 37e1369 and b6dcd03 show them.
settings:
  task: auto
  range: null
  output_range: null
  align_corners: true
  model_args: null
  input_size: null
  labels: null
  top_k: 5
  mean: null
  std: null
  runtime: auto
  precision: auto
  device: auto
  threads: null
  tune_seconds: 30
  memory_mb: null
  max_side: null
  max_bytes: 104857600
  max_pixels: 70000000
  max_output_pixels: 210000000
  max_reply_bytes: 536870912
  workers: null
  batch_size: null
  batch_delay_ms: 2
  max_queue: 100
  stall_seconds: 300
  inputs: null
  output: null
  region: whole
  face_detector: yunet
  max_video_bytes: 17179869184
  max_frames: 1000000
  max_clip_seconds: 43200
  segment_frames: 60
model flags: &model
  --model-file: {takes: text}
  --handler: {takes: text}
  --script: {takes: text}
  --warm-up: {takes: text}
  --requirements: {takes: text}
  --extra-file: {takes: text, repeats: true}
  --config: {takes: text}
  --set: {takes: text, repeats: true}
commands:
  serve:
    required: []
    repeats last: true
    flags:
      <<: *model
      --port: {takes: integer, default: 8080}
      --host: {takes: text, default: 127.0.0.1}
      --name: {takes: text}
      --workers: {takes: text}
      --drain-seconds: {takes: integer, default: 25}
      --server-file: {takes: text}
      --metrics-port: {takes: integer, default: 0}
      --metrics-host: {takes: text}
      --log-file: {takes: text}
      --log-format: {takes: text, choices: [text, json]}
      --token-file: {takes: text}
      --token: {takes: text}
      --no-auth: {takes: nothing}
      --tls-cert: {takes: text}
      --tls-key: {takes: text}
      --cors-origin: {takes: text, repeats: true}
      --jobs-dir: {takes: text}
      --jobs-max-mb: {takes: integer}
      --jobs-keep-seconds: {takes: integer}
      --engine: {takes: text, choices: [torchserve, ray], default: torchserve}
      --address: {takes: text}
      --max-workers: {takes: integer}
  replace:
    required: [MODEL]
    repeats last: false
    flags:
      <<: *model
      --name: {takes: text}
      --port: {takes: integer, default: 8080}
  run:
    required: [MODEL, INPUT, -o, OUT]
    repeats last: true
    flags:
      <<: *model
      -o --output: {takes: text}
      --format: {takes: text}
      --quality: {takes: integer}
      --param: {takes: text, repeats: true}
      --engine: {takes: text, choices: [local, ray], default: local}
      --address: {takes: text}
      --workers: {takes: text}
  build:
    required: [MODEL, -o, OUT]
    repeats last: false
    flags:
      <<: *model
      -o --output: {takes: text}
      --name: {takes: text}
      --engine: {takes: text, choices: [torchserve, ray], default: torchserve}
  bench:
    required: [MODEL]
    repeats last: false
    flags:
      <<: *model
      --size: {takes: integer, default: 512}
      --json: {takes: nothing}
  config:
    required: []
    repeats last: false
    flags:
      --handler: {takes: nothing}
  check:
    required: [TARGET]
    repeats last: false
    flags:
      --endpoint: {takes: text, choices: [realtime, serverless, async, torchserve]}
      --workers: {takes: integer, default: 1}
      --memory-mb: {takes: integer}
      --gpu: {takes: nothing}
      --sample: {takes: text}
      --content-type: {takes: text}
      --timeout: {takes: number}
      --json: {takes: nothing}
  doctor:
    required: []
    repeats last: false
    flags:
      --json: {takes: nothing}
  logs:
    required: [TARGET]
    repeats last: false
    flags:
      --region: {takes: text}
      --json: {takes: nothing}
  deploy:
    required: [MODEL]
    repeats last: true
    flags:
      <<: *model
      --name: {takes: text}
      --sample: {takes: text}
      --skip-check: {takes: nothing}
      --dry-run: {takes: nothing}
      --port: {takes: integer, default: 8080}
      --role: {takes: text}
      --region: {takes: text}
      --bucket: {takes: text}
      --instance-type: {takes: text}
      --instance-count: {takes: text}
      --max-instances: {takes: text}
      --scaling-target: {takes: text}
      --data-capture: {takes: text or nothing}
      --capture-percent: {takes: text}
      --serverless: {takes: nothing}
      --serverless-memory-mb: {takes: text}
      --max-concurrency: {takes: text}
      --async: {takes: nothing}
      --engine: {takes: text, choices: [torchserve, ray], default: torchserve}
      --image-uri: {takes: text}
  delete:
    required: [NAME]
    repeats last: false
    flags:
      --region: {takes: text}
      --bucket: {takes: text}

