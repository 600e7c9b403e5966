# Each alert has a series that must fire it, and a similar one that must not.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="fleetctl", instance="a:9477"}', values: 0x40}
      - {series: 'up{job="fleetctl", instance="b:9477"}', values: 1x40}
      - {series: 'fleetctl_listing_up{instance="a:9477"}', values: 0x40}
      - {series: 'fleetctl_listing_up{instance="b:9477"}', values: 1x37 0x2}
      - {series: 'fleetctl_problems{code="inventory"}', values: 1x40}
      - {series: 'fleetctl_problems{code="unreachable"}', values: 1x40}
      - {series: 'fleetctl_host_up{host="dead"}', values: 0x40}
      - {series: 'fleetctl_host_up{host="rebooting"}', values: 1x37 0x2}
      - {series: 'fleetctl_gpu_usable{host="gpu1", gpu="0"}', values: 1x40}
      - {series: 'fleetctl_gpu_usable{host="gpu1", gpu="1"}', values: 0x40}

      - {series: 'fleetctl_workers_target{pool="short", model="L4"}', values: 4x40}
      - {series: 'fleetctl_workers{pool="short", model="L4", state="running"}', values: 3x40}
      - {series: 'fleetctl_workers{pool="short", model="L4", state="failed"}', values: 1x40}
      - {series: 'fleetctl_workers_target{pool="ending", model="L4"}', values: 4x40}
      - {series: 'fleetctl_workers{pool="ending", model="L4", state="running"}', values: 3x40}
      - {series: 'fleetctl_workers{pool="ending", model="L4", state="finished"}', values: 1x40}
      - {series: 'fleetctl_pool_backlog{pool="short"}', values: 9x40}
      - {series: 'fleetctl_workers_target{pool="empty", model="L4"}', values: 4x40}
      - {series: 'fleetctl_workers{pool="empty", model="L4", state="running"}', values: 0x40}
      - {series: 'fleetctl_pool_backlog{pool="empty"}', values: 0x40}

      - {series: 'fleetctl_worker_restarts_total{worker="gpu1a"}', values: 0+1x40}
      - {series: 'fleetctl_worker_restarts_total{worker="gpu1b"}', values: 9x35 0x4}
      - {series: 'fleetctl_worker_units_per_second{worker="gpu1c"}', values: 0x40}
      - {series: 'fleetctl_worker_units_per_second{worker="gpu1d"}', values: 0.1x40}

      - {series: 'fleetctl_host_usd_per_hour{host="idle"}', values: 0.7x40}
      - {series: 'fleetctl_gpu_idle{host="idle", gpu="0", model="L4"}', values: 1x40}
      - {series: 'fleetctl_host_usd_per_hour{host="half"}', values: 0.7x40}
      - {series: 'fleetctl_gpu_idle{host="half", gpu="0", model="L4"}', values: 1x40}
      - {series: 'fleetctl_gpu_idle{host="half", gpu="1", model="L4"}', values: 0x40}
      - {series: 'fleetctl_gpu_idle{host="free", gpu="0", model="L4"}', values: 1x40}
    alert_rule_test:
      - alertname: FleetNotScraped
        eval_time: 40m
        exp_alerts:
          - exp_labels: {job: fleetctl, instance: "a:9477"}
            exp_annotations: {summary: "`fleetctl metrics` gives no figures at a:9477."}
      - alertname: ListingFailed
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: "a:9477"}
            exp_annotations: {summary: "A source cannot list its hosts. See `fleetctl hosts`."}
      - alertname: InventoryBroken
        eval_time: 40m
        exp_alerts:
          - exp_labels: {code: inventory}
            exp_annotations: {summary: "The inventory cannot be read. See `fleetctl doctor`."}
      - alertname: HostDown
        eval_time: 40m
        exp_alerts:
          - exp_labels: {host: dead}
            exp_annotations: {summary: "dead cannot be read."}
      - alertname: GpuUnusable
        eval_time: 40m
        exp_alerts:
          - exp_labels: {host: gpu1, gpu: "1"}
            exp_annotations: {summary: "GPU 1 of gpu1 cannot be used."}
      - alertname: PoolShort
        eval_time: 40m
        exp_alerts:
          - exp_labels: {pool: short, model: L4}
            exp_annotations: {summary: "The pool short is 1 short of its target."}
      - alertname: WorkerCrashing
        eval_time: 40m
        exp_alerts:
          - exp_labels: {worker: gpu1a}
            exp_annotations: {summary: "gpu1a keeps exiting. See `fleetctl logs gpu1a`."}
      - alertname: WorkerStalled
        eval_time: 40m
        exp_alerts:
          - exp_labels: {worker: gpu1c}
            exp_annotations: {summary: "gpu1c runs, and its counter does not move."}
      - alertname: PaidHostIdle
        eval_time: 40m
        exp_alerts:
          - exp_labels: {host: idle}
            exp_annotations: {summary: "idle costs $0.7 an hour, and its GPUs are idle."}
