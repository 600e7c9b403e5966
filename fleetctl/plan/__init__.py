"""Deciding what to do on one host. Pure: values in, steps with their reasons out, and no I/O or clock."""
