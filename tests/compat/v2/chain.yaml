version: 1
max_side: 32
runtime: torch
precision: fp32
steps:
  - name: dimmed
    model: net.pt
    model_file: net.py
    extra_files: [gain.txt]
    range: 0..1
    params: {amount: 0.5}
  - name: mixed
    model: net.pt
    model_file: mix.py
    range: 0..1
    inputs: {other: {kind: picture}}
    from: {image: dimmed, other: request.image}
