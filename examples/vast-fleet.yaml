# Rentals that are set up and filled as they appear:
#   fleetctl secret set DATABASE_URL --store file
#   fleetctl secret set ALERT_URL --store file
#   fleetctl cron install
# After a change to the code:  fleetctl restart --outdated

ssh:
  key: ~/.ssh/id_ed25519      # without a passphrase, since cron has no SSH agent

sources:
  - type: vast
    label: "*neucodec*"
    name_from: 'nc-\d+'
    # Fetch the outputs of a rental that has been idle for half an hour, and stop it.
    idle: {after: 30m, action: stop, collect: {from: /app/out, to: results/}}

pools:
  encode:
    command: python3 worker.py --worker-id {worker}
    workdir: /app
    files: [worker.py, requirements.txt, src/]
    setup: pip install -r requirements.txt
    per_gpu: {RTX 4090: 4, RTX 3090: 3, L40: 4, L40S: 4, RTX A6000: 5, default: 3}
    vram: 3 GiB
    secrets: [DATABASE_URL]
    stagger: 5s
    stall_after: 10m
    progress: 'processed (\d+) shards'

notify:
  webhook: {secret: ALERT_URL}
