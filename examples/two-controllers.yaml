# One fleet, and a controller for each region. Both have this file, and each selects its own hosts:
#
#   fleetctl rebalance --every 1m tag:eu        # or  fleetctl cron install tag:eu
#   fleetctl rebalance --every 1m tag:us
#
# `fleetctl ps` shows the whole fleet from either.

hosts:
  - {address: "eu[001-500]", tags: [eu]}
  - {address: "us[001-500]", tags: [us]}

pools:
  encode:
    command: python3 worker.py --worker-id {worker}
    workdir: /srv/app
    per_gpu: 2
