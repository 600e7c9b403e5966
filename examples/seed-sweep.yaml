# Six runs, run_1 to run_6, with the seeds 0 to 5:  fleetctl run sweep
# A GPU with 10000 MiB free is a slot, and smaller GPUs are grouped until they add up.

hosts: [local]

jobs:
  sweep:
    command: python3 train.py --name run_{task_number} --seed {seed} --device {devices}
    workdir: ~/project
    each: {seed: 0..5}
    vram: 10000 MiB
    group_gpus: true
