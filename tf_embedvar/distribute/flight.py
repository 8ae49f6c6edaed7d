"""The steps that have been given to TensorFlow's coordinator, and their results."""

import collections
import random
import threading
import time
from typing import Any

import numpy as np
import tensorflow as tf

from tf_embedvar import internals
from tf_embedvar.distribute.cluster import Cluster
from tf_embedvar.distribute.feed import Feed

_QUIET_SECONDS = 20.0  # after which tasks are asked whether they are still there


class Flight:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._coordinator: internals.Coordinator | None = None
        self._event = threading.Event()
        self._pending: list[tuple[Any, float]] = []  # each with when it was launched
        self._workers: list[str] = []
        self._checked_at = 0.0
        self.results: collections.deque[np.ndarray] = collections.deque()
        self.lost_workers: set[str] = set()
        self.error: tf.errors.OpError | None = None  # of a step, which ended all the others too

    def __len__(self) -> int:
        return len(self._pending) + len(self.results)

    def launch(self, function: Any, feed: Feed) -> None:
        if self._workers != list(feed.pipelines):
            self.settle()
        if self._coordinator is None:
            self._workers = list(feed.pipelines)
            self._coordinator = internals.Coordinator(
                self._cluster.strategy, self._workers, self._is_lost, self._event.set
            )
        pipelines = [random.SystemRandom().choice(feed.pipelines[x]) for x in self._workers]
        arguments = [[x.iterator for x in pipelines], [x.tag for x in pipelines]]
        per_worker = tuple(map(self._coordinator.per_worker, arguments))
        self._pending.append((self._coordinator.schedule(function, per_worker), time.monotonic()))

    def wait(self, for_all: bool = False) -> None:
        """Waits for a result or for all, or until there is an `error` or no worker."""
        while self._coordinator and self._pending:
            self._event.clear()
            self._collect()
            try:
                self._coordinator.done()
                self._require_signs_of_life()
            except tf.errors.OpError as error:
                self.error = error
            if self.error or self.lost_workers.issuperset(self._workers):
                self.land()
            if not self._pending or (self.results and not for_all):
                return
            self._event.wait(0.05)

    def settle(self) -> None:
        """Waits for the steps under way, and keeps their results."""
        self.wait(for_all=True)
        self.land()

    def land(self) -> None:
        """Ends the coordinator, and gives up the steps that have not finished."""
        if self._coordinator:
            self._coordinator.close()
            self._collect()
        self._coordinator, self._pending = None, []

    def _collect(self) -> None:
        for pending in [x for x in self._pending if internals.Coordinator.has_arrived(x[0])]:
            self._pending.remove(pending)
            self.results.append(pending[0].fetch())

    def _require_signs_of_life(self) -> None:
        """A host that loses power closes no connection."""
        if (
            self._pending
            and time.monotonic() - max(self._pending[0][1], self._checked_at) > _QUIET_SECONDS
        ):
            if any(self._cluster.lost()):
                raise tf.errors.UnavailableError(None, None, "A task has stopped answering.")
            self._checked_at = time.monotonic()

    def _is_lost(self, worker: str) -> bool:
        lost_workers = self.lost_workers  # of this coordinator, which may be closed meanwhile
        if is_lost := self._cluster.is_lost(worker):
            lost_workers.add(worker)
        return is_lost
