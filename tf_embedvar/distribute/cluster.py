"""Adds, removes and replaces the tasks of a cluster on which nothing is running."""

import collections
import logging
import time
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_embedvar.distribute import membership, network
from tf_embedvar.distribute.strategy import ElasticStrategy
from tf_embedvar.table.layout import BUCKETS, Layout, device_of
from tf_embedvar.table.library import ops
from tf_embedvar.table.resharding import Resharding, start_afresh

_logger = logging.getLogger("tf_embedvar")


def checked_addresses(argument: str, addresses: Any) -> list[str]:
    if not isinstance(addresses, list | tuple) or not 0 < len(addresses) <= BUCKETS:
        raise ValueError(
            f"scale: `{argument}` must be the whole new list, of 1 to {BUCKETS} addresses. "
            f"Received: {argument}={addresses!r:.200}"
        )
    for address in addresses:
        network.split("scale", argument, address)
    return list(addresses)


def wait_for(addresses: Sequence[str], seconds: float) -> list[str]:
    """Returns those that answer, once all do or the time is up."""
    deadline = time.monotonic() + seconds
    while True:
        identities = network.identify_all(addresses)
        if all(identities) or time.monotonic() > deadline:
            return [address for address, x in zip(addresses, identities, strict=True) if x]
        time.sleep(0.2)


class Cluster:
    def __init__(self, resolver: Any, patience: float) -> None:
        spec = resolver.cluster_spec()
        if not {"ps", "worker"} <= set(spec.jobs):
            raise ValueError(f"A cluster needs a 'ps' and a 'worker'. Received: {spec.as_dict()}")
        addresses = [x for job in ("ps", "worker") for x in spec.job_tasks(job) if x]
        if absent := set(addresses) - set(wait_for(addresses, patience)):
            raise ValueError(f"No TensorFlow server answers at {sorted(absent)}.")
        self.patience = patience
        self._identities = self._identified(addresses)
        protocol = getattr(resolver, "rpc_layer", None)
        membership.connect(spec, protocol)
        for job in ("ps", "worker"):
            for task in membership.tasks(job):
                _require_ops(device_of(job, task))
        self.strategy = ElasticStrategy(protocol)
        self.absent_workers: list[str] = []  # that were lost, and may come back

    @property
    def servers(self) -> list[str]:
        return [membership.address_of(device) or "" for device in self.strategy.layout.servers]

    @property
    def workers(self) -> dict[str, str]:
        """Their addresses, by device."""
        return {device_of("worker", n): x for n, x in membership.tasks("worker").items()}

    def is_lost(self, device: str) -> bool:
        """Whether a task is down, or has been started again and so has forgotten everything."""
        address = membership.address_of(device)
        return address is None or network.identify(address) != self._identities[address]

    def lost(self) -> tuple[list[str], list[str]]:
        """Returns the devices of the lost servers, and those of the lost workers."""
        servers, workers = (
            dict(zip(self.strategy.layout.servers, self.servers, strict=True)),
            self.workers,
        )
        addresses = [*servers.values(), *workers.values()]
        found = dict(zip(addresses, network.identify_all(addresses), strict=True))
        return (
            [device for device, x in servers.items() if found[x] != self._identities[x]],
            [device for device, x in workers.items() if found[x] != self._identities[x]],
        )

    def check(self, servers: Sequence[str] | None, workers: Sequence[str] | None) -> None:
        """Raises if the cluster cannot become this one. It disturbs no training."""
        jobs = {"ps": servers or self.servers, "worker": workers or list(self.workers.values())}
        if swapped := {*jobs["ps"]} & {*self.workers.values()} | {*jobs["worker"]} & {
            *self.servers
        }:
            raise ValueError(f"scale: {sorted(swapped)} has the other job. Remove it there first.")
        members = {*self.servers, *self.workers.values()}
        new = [x for job in jobs.values() for x in job if x not in members]
        for address, count in collections.Counter(jobs["ps"] + jobs["worker"]).items():
            if count > 1:
                raise ValueError(f"scale: {address} is listed twice.")
        self._identified([*members, *membership.tasks(membership.CHIEF).values(), *new], new)

    def _identified(
        self, addresses: Sequence[str], needed: Sequence[str] | None = None
    ) -> dict[str, bytes | None]:
        identities, owners = network.identify_all(addresses), {}
        for address, identity in zip(addresses, identities, strict=True):
            if identity is None and (needed is None or address in needed):
                raise ValueError(f"No TensorFlow server answers at {address}.")
            if identity in owners:
                raise ValueError(f"{owners[identity]} and {address} are the same server.")
            owners |= {identity: address} if identity else {}
        return dict(zip(addresses, identities, strict=True))

    def change(self, servers: Sequence[str] | None, workers: Sequence[str] | None) -> None:
        """Makes the whole change, or else leaves everything as it was."""
        before = self.workers
        added = self._add("worker", [x for x in workers or () if x not in before.values()])
        try:
            if servers is not None and list(servers) != self.servers:
                self._change_servers(servers)
        except BaseException:
            _remove(added)
            raise
        if workers is not None:
            _remove([device for device, address in before.items() if address not in workers])
            self.absent_workers = []

    def drop(self, servers: Sequence[str], workers: Sequence[str]) -> None:
        """Disconnects from lost tasks in one step, since any other change would wait for them."""
        self.absent_workers += [self.workers[device] for device in workers]
        _remove([*servers, *workers])

    def take_back_workers(self) -> None:
        back = wait_for(self.absent_workers, 0)
        self._add("worker", back)
        self.absent_workers = [address for address in self.absent_workers if address not in back]

    def replace_servers(self, lost: dict[str, str]) -> list[tf.Variable]:
        """Leaves every table to be restored, and returns the variables that are now zeros."""
        strategy, old = self.strategy, self.strategy.layout
        _logger.warning("Waiting up to %g s for %s.", self.patience, list(lost.values()))
        back = self._add("ps", wait_for(list(lost.values()), self.patience))
        servers = [device for device in old.servers if device not in lost] + back
        if not servers:
            raise tf.errors.UnavailableError(None, None, "No parameter server is left.")
        layout, emptied = Layout.even(servers), strategy.variables_on(list(lost))
        for table in strategy.tables():
            start_afresh(table, layout, list(lost))
        strategy.copy_variables(list(lost), layout, are_lost=True)()
        strategy.layout = layout
        return emptied

    def _change_servers(self, addresses: Sequence[str]) -> None:
        strategy, old = self.strategy, self.strategy.layout
        devices = dict(zip(self.servers, old.servers, strict=True))
        joining = [address for address in addresses if address not in devices]
        added = self._add("ps", joining)
        devices |= zip(joining, added, strict=True)
        new = old.over([devices[address] for address in addresses])
        leaving = [server for server in old.servers if server not in new.servers]
        resharding = Resharding(strategy.tables(), old, new)
        try:
            switch_variables = strategy.copy_variables(leaving, new)
            resharding.copy()
        except BaseException:
            try:
                resharding.abort(is_up=lambda server: not self.is_lost(server))
            finally:
                _remove(added)
            raise
        switch_variables()
        strategy.layout = new
        try:
            resharding.commit()
        finally:
            _remove(leaving)

    def _add(self, job: str, addresses: Sequence[str]) -> list[str]:
        # TensorFlow would wait for ever for one that is down.
        self._identities |= self._identified(addresses)
        devices = [device_of(job, task) for task in membership.add(job, addresses)]
        try:
            for device in devices:
                _require_ops(device)
        except BaseException:
            _remove(devices)
            raise
        return devices


def _remove(devices: Sequence[str]) -> None:
    membership.remove([tf.DeviceSpec.from_string(device) for device in devices])


def _require_ops(device: str) -> None:
    try:
        with tf.device(device):
            ops.embed_var_task()
    except (tf.errors.NotFoundError, tf.errors.InvalidArgumentError):
        raise ValueError(
            f"The server at {membership.address_of(device)} lacks the ops of this release of "
            "tf_embedvar. Start it with `tf-embedvar server`."
        ) from None
