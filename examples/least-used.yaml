# Train on two free GPUs, or on the least used ones if all are busy. On this machine, no inventory is needed:
#   fleetctl run --gpu-count 2 --when-busy share -- python train.py
# This file does the same across several machines:  fleetctl run train

hosts: [gpu1, gpu2]

jobs:
  train:
    command: torchrun --nproc-per-node {gpu_count} --master-port {port} train.py
    workdir: ~/project
    gpu_count: 2
    when_busy: share
