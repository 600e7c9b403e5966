"""A seeded simulation: the real controller, agent and keepers, on a modelled Linux and network, by a virtual clock.

`clock`, `kernel`, `syscalls` and `wire` are the model, and `agent` loads the agent's source onto it. `programs` are
what users run there. `world` draws a fleet and its misfortunes from a seed. `releases` adds code that changes, in the
folder that `project` keeps, with `pool_events` and `job_events` for what people then do. `outages` adds what fails for
a while, in `source`, on a `laptop` or on a host's disk, and `sweep` is a detached job that meets only those. `observer`
holds it all to the promises, with `rollout_checks`, `job_checks` and `outage_checks`.

`rentals` is another kind of world. Its hosts are each a `rental` of the provider in `vast`, and `rental_checks`
observes it. `queue` is a third, with several jobs at once, which `queue_checks` observes. In every kind, `spawning`
stands in for the start of the background scheduler.
"""
