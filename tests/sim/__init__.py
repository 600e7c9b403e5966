"""A seeded simulation: the real controller, agent and keepers, on a modelled Linux and network, by a virtual clock.

`clock`, `kernel`, `syscalls` and `wire` are the model, and `agent` loads the agent's source onto it. `programs` are
what users run there. `world` draws a fleet and its misfortunes from a seed, and `observer` holds it to the promises.
"""
