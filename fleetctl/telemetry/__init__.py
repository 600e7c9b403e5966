"""Figures that are derived from the hosts' counts: rates of work, prices, and what is idle."""
