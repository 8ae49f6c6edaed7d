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
from tf_embedvar.distribute.cluster import Cluster, checked_addresses, wait_for
from tf_embedvar.distribute.feed import Feed
from tf_embedvar.distribute.flight import Flight
from tf_embedvar.table.anchor import table_of
from tf_embedvar.table.checkpointing import StreamedRows

_logger = logging.getLogger("tf_embedvar")
_PASSING = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError)
_MOST_RETRIES = 3


class Supervisor:
    def __init__(self, cluster: Cluster, model: Any) -> None:
        self.cluster, self._model = cluster, model
        self.flight = Flight(cluster)
        self.manager: IncrementalManager | None = None  # has the last checkpoint
        self.callbacks: Sequence[Any] = ()
        self.feeds: list[Feed] = []
        self.restores = self.failures_in_a_row = 0
        self._lock, self._waiting = threading.RLock(), list[None]()
        self._deferred: tf.errors.OpError | None = None
        self._search: Future[list[str]] | None = None

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """The cluster is one thread's at a time. Training gives way between steps."""
        self._waiting.append(None)
        with self._lock:
            self._waiting.pop()
            yield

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
        error, self._deferred = self._deferred, None
        if error:
            raise error
        if self.flight.lost_workers:
            self.settle()
            self.repair()
        if may_scale and self._has_found_a_worker():
            self.settle()
            self._announce()
            self.repair()
            self.cluster.take_back_workers()

    def settle(self) -> None:
        """Waits for the steps under way, whose results stay in the flight."""
        self.flight.wait(for_all=True)
        self.flight.land()

    def scale(self, servers: Any, workers: Any) -> None:
        if servers is None and workers is None:
            raise ValueError("scale: give `ps`, `workers` or both.")
        servers = None if servers is None else checked_addresses("ps", servers)
        workers = None if workers is None else checked_addresses("workers", workers)
        self.cluster.check(servers, workers)
        with self.turn():
            try:
                self.settle()
            except tf.errors.OpError as error:
                self.flight.land()
                self._deferred = None if self.repair() else error  # for the training loop
            self.repair()
            self.cluster.check(servers, workers)  # again, since another change may have come first
            self._announce()
            try:
                self.cluster.change(servers, workers)
            finally:
                self._forget_traces()

    def recover(self, error: tf.errors.OpError) -> None:
        """After a step has failed: returns if training can go on, and otherwise raises."""
        self.flight.land()
        if self.repair():
            return
        self.failures_in_a_row += 1
        if not isinstance(error, _PASSING) or self.failures_in_a_row > _MOST_RETRIES:
            raise error
        _logger.warning("A step failed, and is tried again: %s", error.message)
        if isinstance(error, tf.errors.CancelledError):  # a cancelled iterator stays so
            for feed in self.feeds:
                feed.rewind()
        time.sleep(self.failures_in_a_row - 1)

    def repair(self) -> bool:
        """Replaces or drops the tasks that are lost, and returns whether there were any."""
        self.flight.lost_workers = set()
        servers, workers = self.cluster.lost()
        if not servers and not workers:
            return False
        self.flight.land()
        self._announce()
        addresses = dict(
            zip(self.cluster.strategy.layout.servers, self.cluster.servers, strict=True)
        )
        addresses |= self.cluster.workers
        _logger.warning("Lost %s.", [addresses[device] for device in servers + workers])
        if servers and not (self.manager and self.manager.latest_checkpoint):
            raise tf.errors.UnavailableError(
                None,
                None,
                f"The parameter server at {addresses[servers[0]]} was lost with its rows, and there "
                "is no checkpoint to recover from. Give `fit` an `ev.callbacks."
                "IncrementalCheckpoint`.",
            )
        self.cluster.drop(servers, workers)
        if servers:
            self._restore(self.cluster.replace_servers({x: addresses[x] for x in servers}))
        return True

    def await_a_worker(self) -> None:
        deadline = time.monotonic() + self.cluster.patience
        while not self.cluster.workers:
            if time.monotonic() > deadline:
                raise tf.errors.UnavailableError(None, None, "No worker is left.")
            with self.stepping_aside():
                time.sleep(0.2)
            self.cluster.take_back_workers()

    def _restore(self, emptied: Sequence[tf.Variable]) -> None:
        assert self.manager is not None
        self._forget_traces()
        for feed in self.feeds:
            feed.rewind()
        saved = tf.train.TrackableView(self.manager.checkpoint).descendants()
        covered = {
            id(x.shards if isinstance(x, StreamedRows) else getattr(x, "handle", x)) for x in saved
        }
        zeros = {id(variable.handle) for variable in emptied}
        optimizer = self._model.optimizer
        for weight in [*self._model.weights, *(optimizer.variables if optimizer else ())]:
            state = table.shards if (table := table_of(weight)) else weight.handle
            if id(state) not in covered and (table or id(state) in zeros):
                raise ValueError(
                    f"'{weight.path}' was on a server that is lost, and is not in the checkpoints. "
                    "Keep a subclassed model's layers in attributes or tuples, not lists or dicts."
                )
        _logger.warning("Went back to %s.", self.manager.restore())
        self.restores += 1

    def _has_found_a_worker(self) -> bool:
        """Looks for the absent ones in the background."""
        found = False
        if self._search and self._search.done():
            found, self._search = bool(self._search.result()), None
        if self._search is None and not found and (absent := list(self.cluster.absent_workers)):
            thread = ThreadPoolExecutor(1)
            self._search = thread.submit(lambda: time.sleep(0.5) or wait_for(absent, 0))
            thread.shutdown(wait=False)
        return found

    def _announce(self) -> None:
        for callback in self.callbacks:
            getattr(callback, "on_reconnect", lambda: None)()

    def _forget_traces(self) -> None:
        internals.forget_traces(self._model)
        self.cluster.strategy.changes += 1
