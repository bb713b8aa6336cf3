# The interface of commit 37e1369, as write_v1.py found it. Do not edit.
# A default of ... is one that has no literal.
exports:
  pixserve:
  - Client
  - PixserveError
  - Predictor
  - Server
  - bench
  - build
  - check
  - delete
  - deploy
  - load
  - run
  - serve
  pixserve.handlers:
  - ImageHandler
  - Picture
  - Pipeline
  - Settings
  pixserve.handlers.architectures:
  - Architecture
  - Traits
  pixserve.handlers.sagemaker.hooks:
  - input_fn
  - model_fn
  - output_fn
  - predict_fn
names:
  pixserve:Client: (url='http://127.0.0.1:8080', model=None, token=None, *, ca_file=None, timeout=600, retry_seconds=30)
  pixserve:Client.__enter__: ()
  pixserve:Client.__exit__: (*_)
  pixserve:Client.close: ()
  pixserve:Client.predict: (image, *, format=None, quality=None, max_side=None)
  pixserve:Client.__call__: (image, *, format=None, quality=None, max_side=None)
  pixserve:Client.classify: (image)
  pixserve:Client.infer: (arrays)
  pixserve:Client.invoke: (body, *, content_type='application/octet-stream', accept='*/*')
  pixserve:Client.ping: ()
  pixserve:Client.models: ()
  pixserve:PixserveError: attribute
  pixserve:Predictor: (endpoint_name, sagemaker_session=None, *, region=None, component_name=None)
  pixserve:Predictor.of: (endpoint)
  pixserve:Predictor.endpoint_name: attribute
  pixserve:Predictor.predict: (image, *, format=None, quality=None, max_side=None, target_model=None)
  pixserve:Predictor.__call__: (image, *, format=None, quality=None, max_side=None, target_model=None)
  pixserve:Predictor.invoke: (body, *, content_type='application/octet-stream', accept='*/*', attributes='', target_model=None)
  pixserve:Predictor.delete: ()
  pixserve:Predictor.serializer: attribute
  pixserve:Predictor.deserializer: attribute
  pixserve:Predictor.accept: attribute
  pixserve:Predictor.delete_endpoint: (delete_endpoint_config=True)
  pixserve:Predictor.delete_model: ()
  pixserve:Server: attribute
  pixserve:bench: (model='upscale-x2', *, size=512, **options)
  pixserve:build: (model, output, *, engine='torchserve', **options)
  pixserve:check: (target, *, endpoint=None, workers=1, memory_mb=None, gpu=False, sample=None, content_type=None, timeout=None)
  pixserve:delete: (name, *, region=None, bucket=None)
  pixserve:deploy: (models, *, name=None, role=None, region=None, bucket=None, sample=None, skip_check=False, port=0, dry_run=False, **options)
  pixserve:load: (model='upscale-x2', **options)
  pixserve:run: (model, inputs, output, *, format=None, quality=None, progress=False, engine='local', address=None, **options)
  pixserve:serve: (models='upscale-x2', *, port=8080, host='127.0.0.1', no_auth=False, token=None, tls_cert=None, tls_key=None, drain_seconds=25, metrics_port=0, engine='torchserve', address=None, max_workers=None, **options)
  pixserve.handlers:ImageHandler: attribute
  pixserve.handlers:Picture: (rgb, alpha=None, notes=...)
  pixserve.handlers:Picture.height: attribute
  pixserve.handlers:Picture.width: attribute
  pixserve.handlers:Picture.noting: (notes)
  pixserve.handlers:Picture.to_array: ()
  pixserve.handlers:Picture.to_pil: ()
  pixserve.handlers:Pipeline: attribute
  pixserve.handlers:Settings: (task='auto', range=None, output_range=None, align_corners=True, model_args=None, input_size=None, labels=None, top_k=5, mean=None, std=None, runtime='auto', precision='auto', device='auto', threads=None, tune_seconds=30, memory_mb=None, max_side=None, max_bytes=104857600, max_pixels=70000000, max_output_pixels=210000000, max_reply_bytes=536870912, workers=None, batch_size=None, batch_delay_ms=2, max_queue=100, stall_seconds=300)
  pixserve.handlers:Settings.load_seconds: attribute
  pixserve.handlers:Settings.input_height_and_width: attribute
  pixserve.handlers:Settings.max_request_bytes: attribute
  pixserve.handlers:Settings.says_how_to_scale: attribute
  pixserve.handlers:Settings.updated: (changes)
  pixserve.handlers:Settings.to_stored: ()
  pixserve.handlers:Settings.for_worker: (config)
  pixserve.handlers:Settings.from_stored: (stored)
  pixserve.handlers.errors:PixserveError: attribute
  pixserve.handlers.errors:BadRequest: attribute
  pixserve.handlers.errors:CorruptImage: attribute
  pixserve.handlers.errors:Unauthorized: attribute
  pixserve.handlers.errors:NotFound: attribute
  pixserve.handlers.errors:MethodNotAllowed: attribute
  pixserve.handlers.errors:NotAcceptable: attribute
  pixserve.handlers.errors:TooLarge: attribute
  pixserve.handlers.errors:UnsupportedMedia: attribute
  pixserve.handlers.errors:InferenceError: attribute
  pixserve.handlers.errors:OutOfMemory: attribute
  pixserve.handlers.errors:ModelUnavailable: attribute
  pixserve.handlers.errors:Overloaded: attribute
  pixserve.handlers.errors:WorkerDied: attribute
  pixserve.handlers.errors:ModelError: attribute
  pixserve.handlers.errors:SettingsError: attribute
  pixserve.handlers.errors:FileError: attribute
  pixserve.handlers.errors:ServerError: attribute
  pixserve.handlers.errors:summarise: (error, limit=300)
  pixserve.handlers.errors:install_hint: (extra, package)
  pixserve.handlers.architectures:Architecture: (name, matches, build, finish=...)
  pixserve.handlers.architectures:Traits: (range, scale=1, multiple=1, min_side=1, fixed_size=None)
  pixserve.handlers.architectures:Traits.padded: (height, width)
  pixserve.handlers.architectures.animegan:AnimeGANv2: (align_corners=True)
  pixserve.handlers.architectures.animegan:AnimeGANv2.forward: (image)
  pixserve.handlers.architectures.animegan:ANIMEGAN: attribute
  pixserve.handlers.architectures.compact:Compact: (width, depth, scale, channels=3)
  pixserve.handlers.architectures.compact:Compact.forward: (image)
  pixserve.handlers.architectures.compact:COMPACT: attribute
  pixserve.handlers.runtimes.interface:Runtime: (network, precision, threads)
  pixserve.handlers.runtimes.interface:Runtime.precisions: attribute
  pixserve.handlers.runtimes.interface:Runtime.devices: attribute
  pixserve.handlers.runtimes.interface:Runtime.package: attribute
  pixserve.handlers.runtimes.interface:Runtime.least_tune_seconds: attribute
  pixserve.handlers.runtimes.interface:Runtime.memory_factor: attribute
  pixserve.handlers.runtimes.interface:Runtime.always_in_bands: attribute
  pixserve.handlers.runtimes.interface:Runtime.runs_to_settle: attribute
  pixserve.handlers.runtimes.interface:Runtime.missing: ()
  pixserve.handlers.runtimes.interface:Runtime.version: ()
  pixserve.handlers.runtimes.interface:Runtime.__call__: (images)
  pixserve.handlers.runtimes.interface:Runtime.label: attribute
  pixserve.handlers.runtimes.interface:Runtime.is_reference: attribute
  pixserve.handlers.runtimes.interface:Runtime.rewrite: (graph)
  pixserve.handlers.runtimes.interface:Runtime.release_memory: ()
  pixserve.handlers.sagemaker.hooks:input_fn: (body, content_type)
  pixserve.handlers.sagemaker.hooks:model_fn: (model_dir)
  pixserve.handlers.sagemaker.hooks:output_fn: (image, accept)
  pixserve.handlers.sagemaker.hooks:predict_fn: (image, model)
  pixserve:PixserveError.as_json: ()
dataclasses:
  pixserve.handlers:Picture:
  - rgb
  - alpha
  - notes
  pixserve.handlers:Settings:
  - task
  - range
  - output_range
  - align_corners
  - model_args
  - input_size
  - labels
  - top_k
  - mean
  - std
  - runtime
  - precision
  - device
  - threads
  - tune_seconds
  - memory_mb
  - max_side
  - max_bytes
  - max_pixels
  - max_output_pixels
  - max_reply_bytes
  - workers
  - batch_size
  - batch_delay_ms
  - max_queue
  - stall_seconds
  pixserve.handlers.architectures:Architecture:
  - name
  - matches
  - build
  - finish
  pixserve.handlers.architectures:Traits:
  - range
  - scale
  - multiple
  - min_side
  - fixed_size
errors:
  PixserveError:
    base: Exception
    status: 500
  BadRequest:
    base: PixserveError
    status: 400
  CorruptImage:
    base: BadRequest
    status: 400
  Unauthorized:
    base: BadRequest
    status: 401
  NotFound:
    base: BadRequest
    status: 404
  MethodNotAllowed:
    base: BadRequest
    status: 405
  NotAcceptable:
    base: BadRequest
    status: 406
  TooLarge:
    base: BadRequest
    status: 413
  UnsupportedMedia:
    base: BadRequest
    status: 415
  InferenceError:
    base: PixserveError
    status: 500
  OutOfMemory:
    base: PixserveError
    status: 507
  ModelUnavailable:
    base: PixserveError
    status: 503
  Overloaded:
    base: PixserveError
    status: 503
  WorkerDied:
    base: PixserveError
    status: 503
  ModelError:
    base: PixserveError
    status: 500
  SettingsError:
    base: PixserveError
    status: 500
  FileError:
    base: PixserveError
    status: 500
  ServerError:
    base: PixserveError
    status: 500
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
objects:
  load of a generator:
    __call__: (image, max_side=None)
    fingerprint: attribute
    share_machine: (workers)
    watch: (progress, computing)
    decode: (image, max_side=None)
    process: (picture)
    preprocess: (picture)
    inference: (picture)
    most_together: (picture)
    inference_together: (pictures)
    postprocess: (picture)
    warnings: ()
    describe: ()
    settings: attribute
  load of a classifier:
    __call__: (image)
    infer: (tensors)
    decode: (image)
    process: (image)
    describe: ()
    warnings: ()
    fingerprint: attribute
    settings: attribute
  load of a script:
    __call__: (image)
    fingerprint: attribute
    decode: (image)
    process: (payload)
  run:
    written: attribute
    skipped: attribute
    failed: attribute
  check:
    archive: attribute
    target: attribute
    findings: attribute
    notes: attribute
    answered: attribute
    ok: attribute
    as_json: ()
  finding:
    severity: attribute
    kind: attribute
    file: attribute
    line: attribute
    cause: attribute
    fix: attribute
  serve:
    url: attribute
    port: attribute
    names: attribute
    pid: attribute
    metrics_url: attribute
    management_url: attribute
    grpc_port: attribute
    prediction_url: (name=None)
    worker_pids: (name=None)
    replace: (name, model)
    wait: ()
    stop: ()
    __enter__: ()
    __exit__: (*_)
  initialized handler:
    preprocess: (picture)
    inference: (picture)
    postprocess: (picture)
    initialize: (context)
    handle: (data, context)
    describe: ()
    describe_handle: ()
    warm_up: ()
    pipeline: attribute
    served: attribute
    settings: attribute
    model: attribute
    device: attribute
    context: attribute
    manifest: attribute
commands:
  serve:
    required: []
    repeats last: true
    flags:
      -v --verbose: {takes: nothing}
      --model-file: {takes: text}
      --handler: {takes: text}
      --script: {takes: text}
      --warm-up: {takes: text}
      --requirements: {takes: text}
      --extra-file: {takes: text, repeats: true}
      --config: {takes: text}
      --set: {takes: text, repeats: true}
      --port: {takes: integer, default: 8080}
      --host: {takes: text, default: 127.0.0.1}
      --name: {takes: text}
      --workers: {takes: text}
      --drain-seconds: {takes: integer, default: 25}
      --metrics-port: {takes: integer, default: 0}
      --log-file: {takes: text}
      --token-file: {takes: text}
      --token: {takes: text}
      --no-auth: {takes: nothing}
      --tls-cert: {takes: text}
      --tls-key: {takes: text}
      --engine:
        takes: text
        choices: [torchserve, ray]
        default: torchserve
      --address: {takes: text}
      --max-workers: {takes: integer}
  replace:
    required: [MODEL]
    repeats last: false
    flags:
      -v --verbose: {takes: nothing}
      --model-file: {takes: text}
      --handler: {takes: text}
      --script: {takes: text}
      --warm-up: {takes: text}
      --requirements: {takes: text}
      --extra-file: {takes: text, repeats: true}
      --config: {takes: text}
      --set: {takes: text, repeats: true}
      --name: {takes: text}
      --port: {takes: integer, default: 8080}
  run:
    required: [MODEL, INPUT, -o, OUT]
    repeats last: true
    flags:
      -v --verbose: {takes: nothing}
      --model-file: {takes: text}
      --handler: {takes: text}
      --script: {takes: text}
      --warm-up: {takes: text}
      --requirements: {takes: text}
      --extra-file: {takes: text, repeats: true}
      --config: {takes: text}
      --set: {takes: text, repeats: true}
      -o --output: {takes: text}
      --format: {takes: text}
      --quality: {takes: integer}
      --engine:
        takes: text
        choices: [local, ray]
        default: local
      --address: {takes: text}
      --workers: {takes: text}
  build:
    required: [MODEL, -o, OUT]
    repeats last: false
    flags:
      -v --verbose: {takes: nothing}
      --model-file: {takes: text}
      --handler: {takes: text}
      --script: {takes: text}
      --warm-up: {takes: text}
      --requirements: {takes: text}
      --extra-file: {takes: text, repeats: true}
      --config: {takes: text}
      --set: {takes: text, repeats: true}
      -o --output: {takes: text}
      --name: {takes: text}
      --engine:
        takes: text
        choices: [torchserve, ray]
        default: torchserve
  bench:
    required: [MODEL]
    repeats last: false
    flags:
      -v --verbose: {takes: nothing}
      --model-file: {takes: text}
      --handler: {takes: text}
      --script: {takes: text}
      --warm-up: {takes: text}
      --requirements: {takes: text}
      --extra-file: {takes: text, repeats: true}
      --config: {takes: text}
      --set: {takes: text, repeats: true}
      --size: {takes: integer, default: 512}
      --json: {takes: nothing}
  config:
    required: []
    repeats last: false
    flags:
      -v --verbose: {takes: nothing}
  check:
    required: [TARGET]
    repeats last: false
    flags:
      -v --verbose: {takes: nothing}
      --endpoint:
        takes: text
        choices: [realtime, serverless, async, torchserve]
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
      -v --verbose: {takes: nothing}
      --json: {takes: nothing}
  logs:
    required: [TARGET]
    repeats last: false
    flags:
      -v --verbose: {takes: nothing}
      --region: {takes: text}
      --json: {takes: nothing}
  deploy:
    required: [MODEL]
    repeats last: true
    flags:
      -v --verbose: {takes: nothing}
      --model-file: {takes: text}
      --handler: {takes: text}
      --script: {takes: text}
      --warm-up: {takes: text}
      --requirements: {takes: text}
      --extra-file: {takes: text, repeats: true}
      --config: {takes: text}
      --set: {takes: text, repeats: true}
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
      --engine:
        takes: text
        choices: [torchserve, ray]
        default: torchserve
      --image-uri: {takes: text}
      --accelerator-type: {takes: text, hidden: true}
      --neo: {takes: nothing, hidden: true}
  delete:
    required: [NAME]
    repeats last: false
    flags:
      -v --verbose: {takes: nothing}
      --region: {takes: text}
      --bucket: {takes: text}
