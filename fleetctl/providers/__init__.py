"""GPU cloud providers: one module for each, the HTTP client that they share, and the registry that lists them.

To add a provider, write a module with what `registry.Provider` describes, list it in registry.py, and add its
name to `SOURCE_TYPES` in the inventory's schema.
"""
