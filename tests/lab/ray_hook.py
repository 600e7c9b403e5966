"""A RAY_START_HOOK for lab hosts, which all have the one address 127.0.0.1.

Ray learns its address by pointing a socket at a public one, even when it is given 127.0.0.1. The only switch against
that, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0, also forbids joining a cluster. So the lab sets it for every process, and
this lets `ray start` join all the same.
"""

from ray._private import ray_constants, services


def stay_on_loopback(parameters, head):
    services.node_ip_address_from_perspective = lambda address=None: "127.0.0.1"
    ray_constants.ENABLE_RAY_CLUSTER = True
    # The nodes would otherwise race for one range of ports.
    parameters.min_worker_port = parameters.max_worker_port = 0
