"""`hyperqueue_peer.py TASKS`: short tasks on two HyperQueue workers of 8 cores each. They run here, with no SSH."""

import sys

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

with LocalCluster() as cluster:
    for _ in range(2):
        cluster.start_worker(WorkerConfig(cores=8))
    job, client = Job(), cluster.client()
    for number in range(int(sys.argv[1])):
        job.program(["bash", "-c", f"echo {number} >>ran"])
    client.wait_for_jobs([client.submit(job)])
