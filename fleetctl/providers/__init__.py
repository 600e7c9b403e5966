"""GPU cloud providers: one module for each, the HTTP client that they share, and the registry that lists them.

To add a provider, write a module with what protocol.py describes, list it in registry.py, and add it
to `TERMS` in inventory/rentals.py.
"""
