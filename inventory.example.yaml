# Copy this to inventory.yaml. docs/inventory.md has every key, and `fleetctl doctor` checks the result.

sources:
  - type: vast                # the API key is found where the Vast CLI keeps it
    label: "*neucodec*"       # use only the rentals whose label matches
    name_from: 'nc-\d+'       # neucodec-nc-048 becomes the host nc-048, with workers nc-048a, nc-048b ...

# You can list your own machines too, or instead:
# hosts:
#   - gpu[01-08]
#   - ubuntu@203.0.113.7:2222
#   - ssh -p 40022 root@203.0.113.10 -L 8080:localhost:8080

pools:
  encode:
    command: python3 worker.py --worker-id {worker}
    workdir: /app
    per_gpu: {RTX 4090: 4, RTX 3090: 3, L40: 4, L40S: 4, RTX A6000: 5, default: 3}
    vram: 3 GiB               # a worker starts only where this much GPU memory is free
    secrets: [DATABASE_URL]   # store it first: fleetctl secret set DATABASE_URL
