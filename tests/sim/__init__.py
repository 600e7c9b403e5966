"""A seeded simulation: the real controller, agent and keepers, on a modelled Linux and network, by a virtual clock.

`clock`, `kernel`, `syscalls` and `wire` are the model, and `agent` loads the agent's source onto it. `programs` are
what users run there. `world` draws a fleet and its misfortunes from a seed. `releases` adds code that changes, in the
folder that `project` keeps, with `pool_events` and `job_events` for what people then do. `observer` holds it all to the
promises, with `rollout_checks` and `job_checks`.
"""
