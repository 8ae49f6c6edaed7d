"""Runs a model's steps on the workers, through failures and changes of the cluster."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_embedvar.distribute.cluster import Unrecoverable
from tf_embedvar.distribute.control import Controller
from tf_embedvar.distribute.feed import Feed, Position
from tf_embedvar.distribute.step import Step
from tf_embedvar.distribute.supervisor import Supervisor

_STEPS_PER_WORKER = 2  # in flight: one that runs, and one that waits so that no worker is idle
_LOG_SECONDS = 0.2
_PASSING = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError)
_MOST_RETRIES = 3


class WentBack(Exception):
    """The model has been restored from a checkpoint."""


@dataclasses.dataclass(frozen=True)
class Progress:
    epoch: int = 0
    steps: int = 0  # within the epoch
    totals: Any = 0.0  # of the metrics' variables
    latest: Any = None  # the last step's numbers


class Loop:
    def __init__(
        self,
        supervisor: Supervisor,
        step: Step,
        feed: Feed,
        hooks: Any,
        controller: Controller | None = None,
    ) -> None:
        self._supervisor, self._flight = supervisor, supervisor.flight
        self._step, self.feed, self._hooks, self._controller = step, feed, hooks, controller
        self.progress = Progress()
        self._saved: tuple[Progress, Position] | None = None  # where the last checkpoint was made
        self._restores, self._failures = supervisor.restores, 0
        self._logs: tuple[float, dict[str, Any]] = (-math.inf, {})

    @contextlib.contextmanager
    def running(self) -> Iterator["Loop"]:
        supervisor, flight = self._supervisor, self._flight
        if len(flight):
            raise RuntimeError("Trainer: steps are under way. Evaluate at the end of an epoch.")
        outer, supervisor.callbacks = supervisor.callbacks, self._hooks.callbacks
        try:
            while True:
                with contextlib.suppress(WentBack):
                    self.persist(self._prepare)
                    break
            self.mark()
            yield self
        finally:
            try:
                flight.settle()  # after Ctrl-C too, so that no step is left half applied
            finally:
                flight.land()
                flight.results.clear()
                flight.error, supervisor.callbacks = None, outer
                self.feed.rewind()

    def mark(self) -> None:
        """Makes this the place to go back to, until a callback saves."""
        self._saved = (self.progress, self.feed.position())

    def go_back(self) -> None:
        assert self._saved is not None
        self.progress = self._saved[0]
        self.feed.go_to(self._saved[1])

    def call_back(self, hook: Callable[..., None], *arguments: Any) -> None:
        manager = self._supervisor.manager
        if manager is None or not self._step.training:
            return self.persist(hook, *arguments)
        # From before the save, so that going back repeats input rather than skips it.
        before, place = manager.current, (self.progress, self.feed.position())
        try:
            self.persist(hook, *arguments)
        finally:
            if manager.current != before:
                self._saved = place

    def persist(self, work: Callable[..., None], *arguments: Any) -> None:
        """Repeats work that a failing cluster interrupts. Raises WentBack after a restore."""
        is_done = False
        while not is_done:
            try:
                work(*arguments)
                is_done = True
            except tf.errors.OpError as error:
                self._recover(error)
            if self._restores != self._supervisor.restores:
                self._restores, self._flight.error = self._supervisor.restores, None
                self._flight.results.clear()
                raise WentBack

    def run_epoch(self, steps: int | None) -> None:
        """Goes on from `progress`."""
        if steps is None and self.feed.is_endless:
            raise ValueError("Trainer: the dataset repeats for ever, so give the number of steps.")
        hooks, model, flight = self._hooks, self._supervisor.model, self._flight
        training = self._step.training
        begin = hooks.on_train_batch_begin if training else hooks.on_test_batch_begin
        end = hooks.on_train_batch_end if training else hooks.on_test_batch_end
        begun, self._logs = self.progress.steps, (-math.inf, {})

        def wants_more() -> bool:
            is_stopped = model.stop_training if training else model.stop_evaluating
            is_full = self.progress.steps + len(flight) >= (steps or math.inf)
            return not (is_stopped or is_full or self.feed.has_ended)

        while len(flight) or flight.error or wants_more():
            while flight.results:
                if self._take(flight.results.popleft()):
                    self.call_back(end, self.progress.steps - 1, self.logs(_LOG_SECONDS))
            self.persist(self._between_steps)
            room = len(flight) < _STEPS_PER_WORKER * max(len(self.feed.pipelines), 1)
            if not (room and wants_more()):
                flight.wait()
            elif begun == self.progress.steps + len(flight):
                begun += 1
                self.call_back(begin, begun - 1)
            else:
                self.persist(self._launch)

    def logs(self, max_age: float = 0.0) -> dict[str, Any]:
        progress = self.progress
        if progress.steps and time.monotonic() - self._logs[0] >= max_age:
            self._logs = (time.monotonic(), self._step.logs(progress.totals, progress.latest))
        return dict(self._logs[1])

    def _prepare(self) -> None:
        self._supervisor.repair()
        self._between_steps()
        self.feed.spread_over(list(self._supervisor.cluster.workers))
        self._step.function(self.feed)  # which builds the optimizer, before a callback restores it

    def _between_steps(self) -> None:
        error, self._flight.error = self._flight.error, None
        if error:
            raise error
        self._supervisor.between_steps(may_scale=self._step.training)
        if self._controller:
            self._controller.poll(self._supervisor)

    def _launch(self) -> None:
        if self._flight.results:  # a pipeline may be opened again only once its steps are counted
            return
        self.feed.spread_over(list(self._supervisor.cluster.workers))
        if not self.feed.has_ended:
            self._flight.launch(self._step.function(self.feed), self.feed)

    def _take(self, result: Any) -> bool:
        """Counts a step, and returns whether it had a batch."""
        numbers, before = result[1:], self.progress
        self.feed.note(int(result[0]), had_batch=len(numbers) > 0)
        if len(numbers):
            self._failures = 0
            self.progress = Progress(
                before.epoch, before.steps + 1, before.totals + numbers, numbers
            )
            if self._controller:
                self._controller.count_step()
        return len(numbers) > 0

    def _recover(self, error: tf.errors.OpError) -> None:
        """Returns if work can go on, and otherwise raises."""
        if isinstance(error, Unrecoverable):
            raise error
        self._flight.settle()
        self._flight.error = None
        if not self._supervisor.repair():
            self._failures += 1
            if not isinstance(error, _PASSING) or self._failures > _MOST_RETRIES:
                raise error
            logging.getLogger("tf_embedvar").warning("Going on after an error: %s", error.message)
            time.sleep(self._failures - 1)
        # The steps that were given up have had their batches. A cancelled iterator stays so.
        if self.feed.can_resume or isinstance(error, tf.errors.CancelledError):
            self.feed.reopen()
