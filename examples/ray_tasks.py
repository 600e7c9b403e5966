"""Runs a Ray task on every node that has a GPU, and prints where each ran. It goes with ray.yaml."""

import socket

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


@ray.remote(num_gpus=1)
def whereabouts():
    return f"{socket.gethostname()} GPU {ray.get_gpu_ids()[0]}"


ray.init(address="auto")
nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
places = [NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes]
for line in sorted(ray.get([whereabouts.options(scheduling_strategy=place).remote() for place in places])):
    print(line)
