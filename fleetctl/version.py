"""The version of fleetctl. It has its own module so that any layer can import it without importing the public API."""

__version__ = "0.2.0"
