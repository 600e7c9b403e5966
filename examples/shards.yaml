# Split 92,233 episodes into one range for each GPU:  fleetctl run preprocess
# Add `shards: 480` to make smaller ranges, so that fast GPUs take more of the work.

hosts:
  - node[1-6]

jobs:
  preprocess:
    command: python3 prep.py --start {start} --end {end} --out out/{task}
    workdir: ~/project
    split: 92233              # a range stops just before {end}
    log: logs/shard-{task}.log
    expect: out/{task}
    lost_after: 30m
