"""Ending rentals: the checks, the fetching of outputs, the provider's call, and the idle policy that asks for them."""
