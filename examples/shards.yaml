# 92,233 episodes, in one range for each GPU:  fleetctl run preprocess
# With `shards: 480`, fast GPUs take more of the work.

hosts:
  - node[1-6]

jobs:
  preprocess:
    command: python3 prep.py --start {start} --end {end} --out out/{task}
    workdir: ~/project
    split: 92233              # `end` is excluded
    log: logs/shard-{task}.log
    expect: out/{task}
    lost_after: 30m
