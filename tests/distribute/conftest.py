import pytest
import tensorflow as tf

import tf_embedvar as ev
from tf_embedvar.distribute import local, membership


@pytest.fixture(scope="session")
def processes():
    with ev.distribute.local_cluster(2, 2) as cluster:
        cluster.start(2)
        yield cluster


@pytest.fixture
def connect(processes):
    """Gives a function like `local_cluster`, which uses the same processes again."""

    def connected(num_ps=2, num_workers=2, spares=0, through=lambda address: address):
        local._disconnect()
        if (missing := num_ps + num_workers + spares - len(processes.processes)) > 0:
            processes.start(missing)
        addresses = iter(processes.processes)
        jobs = {"ps": num_ps, "worker": num_workers}
        jobs = {
            job: [through(next(addresses)) for _ in range(count)] for job, count in jobs.items()
        }
        membership.connect(tf.train.ClusterSpec(jobs))
        processes.spares = list(addresses)
        return processes

    return connected
