"""The planner decides what to do on a host.

It is pure: it takes values and returns steps with their reasons, and it does no I/O and reads no clock.
"""
