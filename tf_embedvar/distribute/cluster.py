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


class Unrecoverable(tf.errors.UnavailableError):
    def __init__(self, message: str) -> None:
        super().__init__(None, None, message)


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
        self._addresses: dict[str, str] = {}  # these three by device
        self._identities: dict[str, bytes | None] = {}
        self._given_up: set[str] = set()
        self._unfinished: Resharding | None = None
        identities, protocol = self._identified(addresses), getattr(resolver, "rpc_layer", None)
        membership.connect(spec, protocol)
        self._admit(_members("ps") | _members("worker"), identities)
        self.strategy = ElasticStrategy(protocol)
        self.absent_workers: list[str] = []  # that were lost, and may come back

    @property
    def servers(self) -> list[str]:
        return [self._addresses[device] for device in self.strategy.layout.servers]

    @property
    def workers(self) -> dict[str, str]:
        """Their addresses, by device."""
        return _members("worker")

    def is_lost(self, device: str) -> bool:
        """Whether a task is down, or has been started again and so has forgotten everything."""
        address = membership.address_of(device)
        return address is None or network.identify(address) != self._identities[device]

    def lost(self) -> tuple[list[str], list[str]]:
        """Returns the devices of the lost servers, and those of the lost workers.

        A server that is silent is waited for, since to give one up is to go back to a checkpoint.
        """
        servers, workers = _members("ps"), self.workers
        members = servers | workers
        found = dict(zip(members, network.identify_all(list(members.values())), strict=True))
        if silent := [x for x in servers if not found[x] and x not in self._given_up]:
            _logger.warning(
                "Waiting up to %g s for %s.", self.patience, [servers[x] for x in silent]
            )
            wait_for([servers[device] for device in silent], self.patience)
            found |= {device: network.identify(servers[device]) for device in silent}
        gone = {device for device in members if found[device] != self._identities[device]}
        self._given_up |= gone
        dropped = [device for device in self.strategy.layout.servers if device not in servers]
        return [x for x in servers if x in self._given_up] + dropped, [
            x for x in workers if x in gone
        ]

    def address_of(self, device: str) -> str:
        return self._addresses[device]

    def check(self, servers: Sequence[str] | None, workers: Sequence[str] | None) -> None:
        """Raises if the cluster cannot become this one. It disturbs no training."""
        jobs = {"ps": servers or self.servers, "worker": workers or list(self.workers.values())}
        if swapped := {*jobs["ps"]} & {*self.workers.values()} | {*jobs["worker"]} & {
            *self.servers
        }:
            raise ValueError(f"scale: {sorted(swapped)} has the other job. Remove it there first.")
        members = {*self.servers, *self.workers.values()}
        new = [x for job in jobs.values() for x in job if x not in members]
        for address, count in collections.Counter([*jobs["ps"], *jobs["worker"]]).items():
            if count > 1:
                raise ValueError(f"scale: {address} is listed twice.")
        self._identified([*members, *membership.tasks(membership.CHIEF).values(), *new], new)

    def _identified(
        self, addresses: Sequence[str], needed: Sequence[str] | None = None
    ) -> dict[str, bytes | None]:
        identities = network.identify_all(addresses)
        owners: dict[bytes | None, str] = {}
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
            self.drop(added)
            raise
        if workers is not None:
            self.drop([device for device, address in before.items() if address not in workers])
            self.absent_workers = [x for x in self.absent_workers if x in workers]

    def drop(self, devices: Sequence[str] = ()) -> None:
        """Disconnects from these and from all lost tasks, for which any update would wait."""
        servers, workers = self.lost()
        self.absent_workers += [self._addresses[x] for x in workers if x not in devices]
        members = _members("ps") | self.workers
        gone = [device for device in {*devices, *servers, *workers} if device in members]
        membership.remove(map(tf.DeviceSpec.from_string, gone))

    def take_back_workers(self) -> None:
        back = wait_for(self.absent_workers, 0)
        self.absent_workers = [address for address in self.absent_workers if address not in back]
        try:
            self._add("worker", back)
        except ValueError as error:
            _logger.warning("A worker did not rejoin: %s", error)

    def replace_servers(self, lost: Sequence[str]) -> None:
        """Leaves every table to be restored, and zeros in the lost servers' variables."""
        self._unfinished = None
        wanted = [self._addresses[x] for x in lost if x in self.strategy.layout.servers]
        self._add("ps", [x for x in wait_for(wanted, 0) if x not in _members("ps").values()])
        if not (servers := list(_members("ps"))):
            raise Unrecoverable("No parameter server is left.")
        layout = self.strategy.layout = Layout.even(servers)
        for table in self.strategy.tables():
            start_afresh(table, layout)
        self.strategy.copy_variables(layout, are_lost=True)()

    def finish_change(self) -> None:
        if self._unfinished:
            self._unfinished.clean_up()
            self.drop([x for x in _members("ps") if x not in self.strategy.layout.servers])
            self._unfinished = None

    def _change_servers(self, addresses: Sequence[str]) -> None:
        strategy, old = self.strategy, self.strategy.layout
        devices = dict(zip(self.servers, old.servers, strict=True))
        joining = [address for address in addresses if address not in devices]
        added = self._add("ps", joining)
        devices |= zip(joining, added, strict=True)
        new = old.over([devices[address] for address in addresses])
        resharding = Resharding(strategy.tables(), old, new)
        try:
            switch_variables = strategy.copy_variables(new)
            resharding.copy()
        except BaseException:
            try:
                resharding.abort(is_up=lambda server: not self.is_lost(server))
            finally:
                self._given_up.update(added)
                self.drop(added)
            raise
        switch_variables()
        resharding.commit()
        strategy.layout, self._unfinished = new, resharding
        self.finish_change()

    def _add(self, job: str, addresses: Sequence[str]) -> list[str]:
        if not addresses:
            return []
        self.drop()
        identities = self._identified(addresses)  # TensorFlow would wait for ever for a silent one
        devices = [device_of(job, task) for task in membership.add(job, addresses)]
        try:
            self._admit(dict(zip(devices, addresses, strict=True)), identities)
        except BaseException:
            self._given_up.update(devices)
            self.drop(devices)
            raise
        return devices

    def _admit(self, addresses: dict[str, str], identities: dict[str, bytes | None]) -> None:
        self._addresses |= addresses
        self._identities |= {device: identities[address] for device, address in addresses.items()}
        for device in addresses:
            _require_ops(device)


def _members(job: str) -> dict[str, str]:
    return {device_of(job, task): address for task, address in membership.tasks(job).items()}


def _require_ops(device: str) -> None:
    try:
        with tf.device(device):
            ops.embed_var_task()
    except (tf.errors.NotFoundError, tf.errors.InvalidArgumentError):
        raise ValueError(
            f"The server at {membership.address_of(device)} lacks the ops of this release of "
            "tf_embedvar. Start it with `tf-embedvar server`."
        ) from None
