# Six runs, run_1 to run_6, with the seeds 0 to 5:  fleetctl run sweep
# Each run needs a GPU with 10000 MiB free. Smaller GPUs are grouped until they have that much together.

hosts: [local]

jobs:
  sweep:
    command: python3 train.py --name run_{task_number} --seed {seed} --device {devices}
    workdir: ~/project
    each: {seed: 0..5}
    vram: 10000 MiB
    group_gpus: true
