# A Ray cluster that fleetctl keeps up: a head, and a node on every other host. Each node offers Ray all of its host's
# GPUs. The nodes talk to each other directly, so the hosts need a private network.
#
#   openssl rand -hex 32 | fleetctl secret set RAY_AUTH_TOKEN
#   fleetctl top-up
#   fleetctl exec --pool head -- python ray_tasks.py
#
# Each command ends when its raylet does. `ray start --block` would keep running after its raylet got SIGTERM.

hosts:
  - {name: ray-head, address: 10.0.0.10}
  - {address: "gpu[01-08]", tags: [ray]}

pools:
  head:
    # The first line saves the token in a file, where your own programs on the head find it.
    command: |
      (umask 077; mkdir -p ~/.ray; printenv RAY_AUTH_TOKEN >~/.ray/auth_token)
      ray start --head --port 6379 --num-cpus 0 --num-gpus 0 --include-dashboard false --disable-usage-stats &&
        tail -f /dev/null --pid "$(pgrep --session 0 --exact raylet)"
    activate: source ~/ray/bin/activate     # the same versions of Ray and Python on every host
    hosts: [ray-head]
    per_host: 1
    files: [ray_tasks.py]
    secrets: [RAY_AUTH_TOKEN]
    ready: Ray runtime started
    restart: always
    stop_timeout: 5s                        # its raylet would keep waiting for head processes that have ended
  node:
    command: |
      ray start --address 10.0.0.10:6379 &&
        tail -f /dev/null --pid "$(pgrep --session 0 --exact raylet)"
    activate: source ~/ray/bin/activate
    hosts: [tag:ray]
    per_host: 1
    secrets: [RAY_AUTH_TOKEN]
    ready: Ray runtime started
    restart: always
