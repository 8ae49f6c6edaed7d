"""The tasks that this process is connected to. TensorFlow keeps one cluster for each process."""

import collections
import os
import socket
from collections.abc import Iterable, Mapping

import tensorflow as tf

from tf_embedvar import internals
from tf_embedvar.distribute import network

CHIEF = "chief"
_issued: collections.Counter[str] = collections.Counter()


def tasks(job: str) -> dict[int, str]:
    """Returns a job's addresses by task. Numbers may have gaps: a live task never changes its."""
    definition = internals.server_def()
    jobs = definition.cluster.job if definition else ()
    return {n: x.tasks[n] for x in jobs if x.name == job for n in sorted(x.tasks)}


def address_of(device: str) -> str | None:
    spec = tf.DeviceSpec.from_string(device)
    return tasks(spec.job).get(spec.task)


def spec() -> tf.train.ClusterSpec:
    return tf.train.ClusterSpec(internals.server_def().cluster)


def connect(cluster: tf.train.ClusterSpec, protocol: str | None = None) -> None:
    """Joins a cluster as its chief. Unlike a strategy's own way, it lets servers see each other."""
    jobs = {
        job: {n: cluster.task_address(job, n) for n in cluster.task_indices(job)}
        for job in cluster.jobs
    }
    wanted = {job: jobs.get(job, {}) for job in ("ps", "worker")}
    if tasks(CHIEF):
        return _require_same(wanted) if tasks("ps") or tasks("worker") else _store(wanted)
    addresses = [address for job in wanted.values() for address in job.values()]
    is_local = all(map(network.is_loopback, addresses))
    host = "127.0.0.1" if is_local else socket.getfqdn()
    chief = jobs.get(CHIEF) or dict(enumerate(network.free_addresses(1, host)))
    if network.is_loopback(chief[0]) and not is_local:
        raise ValueError(
            f"Tasks on other hosts cannot reach this process at {chief[0]}, a loopback address. "
            "Give the cluster a 'chief' with an address that they can."
        )
    # As ParameterServerStrategy sets them, which would be too late.
    os.environ["TF_ENABLE_EAGER_CLIENT_STREAMING_ENQUEUE"] = "False"
    os.environ["TF_PS_DISABLE_ASYNC_EXECUTOR_GLOBALLY"] = "True"
    filters = tf.config.experimental.ClusterDeviceFilters()
    for task in wanted["worker"]:  # which need not see each other
        filters.set_device_filters("worker", task, ["/job:ps", f"/job:{CHIEF}"])
    whole = tf.train.ClusterSpec({CHIEF: chief, **wanted})
    tf.config.experimental_connect_to_cluster(
        whole, CHIEF, protocol=protocol, cluster_device_filters=filters
    )
    tf.config.list_logical_devices()  # which starts the chief's server
    network.confine_if_loopback(chief[0])


def _require_same(wanted: Mapping[str, Mapping[int, str]]) -> None:
    if any(tasks(job) != addresses for job, addresses in wanted.items()):
        raise RuntimeError(
            f"This process is connected to the cluster {spec().as_dict()}, and TensorFlow allows "
            "one at a time. Use another process, or leave the other `local_cluster` first."
        )


def add(job: str, addresses: Iterable[str]) -> dict[int, str]:
    """Connects to more tasks, which must be up, and returns them."""
    present = tasks(job)
    added = dict(enumerate(addresses, max(_issued[job], max(present, default=-1) + 1)))
    if added:
        _issued[job] = max(added) + 1
        _store({job: present | added})
    return added


def remove(devices: Iterable[tf.DeviceSpec]) -> None:
    changes: dict[str, dict[int, str]] = {}
    for device in devices:
        changes.setdefault(device.job, tasks(device.job)).pop(device.task, None)
        _issued[device.job] = max(_issued[device.job], device.task + 1)
    if changes:
        _store(changes)


def leave() -> None:
    _store({"ps": {}, "worker": {}})
    _issued.clear()


def _store(changes: Mapping[str, Mapping[int, str]]) -> None:
    # In place: a user's ClusterCoordinator keeps this object, and applies it after a failure.
    definition = internals.server_def()
    jobs = {job.name: dict(job.tasks) for job in definition.cluster.job} | dict(changes)
    definition.cluster.CopyFrom(
        tf.train.ClusterSpec({job: x for job, x in jobs.items() if x}).as_cluster_def()
    )
    definition.ClearField("cluster_device_filters")  # only the first ones count
    internals.update_server_def(definition)
