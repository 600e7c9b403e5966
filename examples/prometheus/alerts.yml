# Alert rules for `fleetctl metrics`. After a change, run `promtool test rules alerts.test.yml`.
groups:
  - name: fleetctl
    rules:
      # While this one fires, the others know nothing.
      - alert: FleetNotScraped
        expr: up{job="fleetctl"} == 0
        for: 5m
        annotations:
          summary: "`fleetctl metrics` gives no figures at {{ $labels.instance }}."

      - alert: ListingFailed
        expr: fleetctl_listing_up == 0
        for: 10m
        annotations:
          summary: "A source cannot list its hosts. See `fleetctl hosts`."

      - alert: InventoryBroken
        expr: fleetctl_problems{code="inventory"} > 0
        for: 10m
        annotations:
          summary: "The inventory cannot be read. See `fleetctl doctor`."

      - alert: HostDown
        expr: fleetctl_host_up == 0
        for: 5m
        annotations:
          summary: "{{ $labels.host }} cannot be read."

      - alert: GpuUnusable
        expr: fleetctl_gpu_usable == 0
        for: 5m
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.host }} cannot be used."

      # Workers that have finished, or that a person stopped, are no shortfall. Nor is a pool with no work left.
      - alert: PoolShort
        expr: >
          fleetctl_workers_target
          - sum without (state) (fleetctl_workers{state=~"starting|running|finished|stopped"}) > 0
          unless ignoring (model) fleetctl_pool_backlog == 0
        for: 15m
        annotations:
          summary: "The pool {{ $labels.pool }} is {{ $value }} short of its target."

      - alert: WorkerCrashing
        expr: increase(fleetctl_worker_restarts_total[15m]) > 3
        annotations:
          summary: "{{ $labels.worker }} keeps exiting. See `fleetctl logs {{ $labels.worker }}`."

      - alert: WorkerStalled
        expr: fleetctl_worker_units_per_second == 0
        for: 15m
        annotations:
          summary: "{{ $labels.worker }} runs, and its counter does not move."

      - alert: PaidHostIdle
        expr: >
          fleetctl_host_usd_per_hour > 0
          and min without (gpu, model) (fleetctl_gpu_idle) == 1
        for: 30m
        annotations:
          summary: "{{ $labels.host }} costs ${{ $value }} an hour, and its GPUs are idle."
