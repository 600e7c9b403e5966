# Run a model server on each pair of GPUs, on ports 8000, 8001 ... of every host. `fleetctl ps --json` lists the ports.
# `fleetctl restart --all --batch 1` replaces one at a time, and waits until each is ready.

sources:
  - {type: runpod, label: "serve-*"}
  - {type: lambda, label: "serve-*"}

pools:
  llm:
    command: vllm serve my-org/my-model --host 127.0.0.1 --port {port} --tensor-parallel-size {gpu_count}
    adopt: 'vllm serve my-org/my-model'
    gpu_count: 2
    per_gpu: {H100: 1, A100 80GB: 1}
    port: 8000
    secrets: [HF_TOKEN]
    ready: 'Application startup complete'
    restart: always
    stop_timeout: 2m
