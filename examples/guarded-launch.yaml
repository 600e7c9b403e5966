# Wait for four empty GPUs, generate, check every output, and only then score:
#   fleetctl run generate tag=a --detach
#   fleetctl run generate tag=b requests=other.jsonl --detach

hosts: [shared-server]

jobs:
  generate:
    params: {requests: requests.jsonl, tag: null}     # null means that `run` must be given a value
    command: ./run_worker.sh {requests} logs/{tag}.log
    workdir: ~/project
    gpu_count: 4              # or name them:  gpus: [4, 5, 6, 7]
    free_below: 2000 MiB
    timeout: 6h
    expect: {rows: "{requests}", path: "{output_root}/strict/{case_id}/{method}/continuation.mp4"}
    then: {command: "./run_eval.sh {rows.profile_name}", gpu_count: 1}
    markers: ".{tag}"
