"""Keeps a cluster fit to train on: applies scaling, and repairs what is lost."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from tf_embedvar import internals
from tf_embedvar.checkpoint import IncrementalManager
from tf_embedvar.distribute.cluster import Cluster, Unrecoverable, checked_addresses, wait_for
from tf_embedvar.distribute.flight import Flight
from tf_embedvar.table.anchor import table_of
from tf_embedvar.table.checkpointing import StreamedRows

_logger = logging.getLogger("tf_embedvar")


class Supervisor:
    def __init__(self, cluster: Cluster, model: Any) -> None:
        self.cluster, self.model = cluster, model
        self.flight = Flight(cluster)
        self.manager: IncrementalManager | None = None  # has the checkpoint to go back to
        self.callbacks: Sequence[Any] = ()
        self.restores = 0
        self._must_restore = False
        self._lock, self._waiting = threading.RLock(), list[None]()
        self._search: Future[list[str]] | None = None

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """The cluster is one thread's at a time. Training gives way between steps."""
        self._waiting.append(None)
        try:
            self._lock.acquire()
        finally:
            self._waiting.pop()
        try:
            yield
        finally:
            self._lock.release()

    @contextlib.contextmanager
    def stepping_aside(self) -> Iterator[None]:
        self._lock.release()
        try:
            yield
        finally:
            self._lock.acquire()

    def between_steps(self, may_scale: bool) -> None:
        if may_scale and self._waiting:
            with self.stepping_aside():
                time.sleep(0.005)
        if self.flight.lost_workers or (may_scale and self._has_found_a_worker()):
            self.flight.settle()
            if not self.repair():
                self._announce()
            if may_scale:
                self.cluster.take_back_workers()
        deadline = time.monotonic() + self.cluster.patience
        while not self.cluster.workers:
            if time.monotonic() > deadline:
                raise Unrecoverable("No worker is left.")
            with self.stepping_aside():
                time.sleep(0.2)
            self.cluster.take_back_workers()

    def scale(self, servers: Any, workers: Any) -> None:
        if servers is None and workers is None:
            raise ValueError("scale: give `ps`, `workers` or both.")
        servers = None if servers is None else checked_addresses("ps", servers)
        workers = None if workers is None else checked_addresses("workers", workers)
        self.cluster.check(servers, workers)
        with self.turn():
            self.flight.settle()
            self.repair()
            self.cluster.check(servers, workers)  # again, since another change may have come first
            self._announce()
            try:
                self.cluster.change(servers, workers)
            finally:
                self._forget_traces()

    def repair(self) -> bool:
        """Replaces or drops the tasks that are lost, and returns whether there were any."""
        self.flight.lost_workers, repaired = set(), False
        while any(lost := self.cluster.lost()) or self._must_restore:
            repaired = True
            try:
                self._repair(*lost)
            except tf.errors.OpError as error:
                if isinstance(error, Unrecoverable) or not any(self.cluster.lost()):
                    raise
        self.cluster.finish_change()
        return repaired

    def _repair(self, servers: list[str], workers: list[str]) -> None:
        self.flight.land()
        self._announce()
        _logger.warning("Lost %s.", list(map(self.cluster.address_of, servers + workers)))
        if not (set(servers) & set(self.cluster.strategy.layout.servers) or self._must_restore):
            return self.cluster.drop()
        manager = self._manager_that_covers(servers)
        self._must_restore = True
        self._forget_traces()
        self.cluster.drop()
        self.cluster.replace_servers(servers)
        _logger.warning("Went back to %s.", manager.restore(manager.current))
        self._must_restore, self.restores = False, self.restores + 1

    def _manager_that_covers(self, lost: list[str]) -> IncrementalManager:
        if self.manager is None or self.manager.current is None:
            raise Unrecoverable(
                f"The parameter server at {', '.join(map(self.cluster.address_of, lost))} was lost "
                "with its rows, and this run has no checkpoint to recover from. Give `fit` an "
                "`ev.callbacks.IncrementalCheckpoint`."
            )
        saved = tf.train.TrackableView(self.manager.checkpoint).descendants()
        states = (
            x.shards if isinstance(x, StreamedRows) else getattr(x, "handle", x) for x in saved
        )
        covered = set(map(id, states))
        for weight in [*self.model.weights, *self.model.optimizer.variables]:
            state = table.shards if (table := table_of(weight)) else weight.handle
            if id(state) not in covered and (table or weight.handle.device in lost):
                raise Unrecoverable(
                    f"'{weight.path}' was on a server that is lost, and is not in the checkpoints. "
                    "The manager's checkpoint must have the whole model and its optimizer."
                )
        return self.manager

    def _has_found_a_worker(self) -> bool:
        """Looks for the absent ones in the background."""
        found = False
        if self._search and self._search.done():
            found, self._search = bool(self._search.result()), None
        if self._search is None and not found and (absent := list(self.cluster.absent_workers)):
            thread = ThreadPoolExecutor(1)
            self._search = thread.submit(wait_for, absent, 0.5)
            thread.shutdown(wait=False)
        return found

    def _announce(self) -> None:
        for callback in self.callbacks:
            getattr(callback, "on_reconnect", lambda: None)()

    def _forget_traces(self) -> None:
        internals.forget_traces(self.model)
        self.cluster.strategy.changes += 1
