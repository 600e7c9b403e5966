# Servers that colleagues use too. Workers start only on GPUs that are nearly empty.

ssh:
  jump: me@gate.example.edu
  via: openssh                # uses your ControlMaster, so the second factor is asked for once
  host_keys: strict

hosts:
  - gpu[01-08]
  - {address: bigbox, gpus: [6, 7]}     # use only these two of its GPUs

pools:
  embed:
    command: python embed.py --name {worker}
    workdir: ~/project
    activate: source ~/miniconda3/etc/profile.d/conda.sh && conda activate embed
    per_gpu: auto
    vram: 6 GiB
    free_below: 2000 MiB
    max_per_host: 6
    max_restarts: 5
