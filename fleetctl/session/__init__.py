"""A pass over the fleet: list the hosts, select some, and visit them all at once."""
