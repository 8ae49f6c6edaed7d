"""`fit` and `evaluate` on parameter servers, where Keras 3's own do not run."""

import contextlib
import math
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_embedvar import arguments, internals
from tf_embedvar.callbacks import IncrementalCheckpoint
from tf_embedvar.distribute.cluster import Cluster
from tf_embedvar.distribute.control import Controller, ControlService
from tf_embedvar.distribute.feed import Feed
from tf_embedvar.distribute.protocol import Credentials, Tls
from tf_embedvar.distribute.step import RAN, Step
from tf_embedvar.distribute.supervisor import Supervisor

_STEPS_PER_WORKER = 2  # in flight: one that runs, and one that waits so that no worker is idle
_LOG_SECONDS = 0.2
_open: weakref.WeakSet["Trainer"] = weakref.WeakSet()


def close_trainers() -> None:
    for trainer in list(_open):
        trainer.close()


class Trainer:
    """Trains a Keras model on a cluster whose servers and workers may change meanwhile.

    Args:
        cluster_resolver: Names the `ps` and `worker` tasks. This process is the `chief`.
        build_model: Returns a compiled model. It is called once, under the strategy's scope.
        control_address: Where to listen for `UpdateServerDef`, or `None` for nowhere. Any address
            but a loopback one needs `token` or `tls`.
        token: A secret that callers must present.
        tls: Certificates for the control port. Callers must have one from the same authority.
        controller: The address of a DeepRec controller to poll, every `check_steps` steps.
        patience: The seconds to wait for a task to start, and for a lost server to come back.

    Attributes:
        model: The model, which stays the same object however the cluster changes.
        strategy: Compile the model again, or add to it, inside `strategy.scope()`.
    """

    def __init__(
        self,
        cluster_resolver: Any,
        build_model: Callable[[], keras.Model],
        *,
        control_address: str | None = "127.0.0.1:0",
        token: str | None = None,
        tls: Tls | None = None,
        controller: str | None = None,
        check_steps: int = 1000,
        patience: float = 60.0,
    ) -> None:
        if not callable(build_model) or isinstance(build_model, keras.layers.Layer):
            raise TypeError(
                "Trainer: `build_model` must be a function that makes the model, which has to be "
                f"made on the servers. Received: build_model={build_model!r}"
            )
        patience = arguments.number("Trainer", "patience", patience, above=0)
        check_steps = arguments.integer("Trainer", "check_steps", check_steps)
        self._controller = Controller(controller, check_steps) if controller else None
        self._service = None
        if control_address is not None:
            self._service = ControlService(control_address, Credentials(token, tls))
            weakref.finalize(self, self._service.stop)
        try:
            cluster = Cluster(cluster_resolver, patience)
            self.strategy = cluster.strategy
            with self.strategy.scope():
                self.model = build_model()
            if not isinstance(self.model, keras.Model) or not self.model.compiled:
                raise ValueError(
                    f"Trainer: `build_model` must return a compiled model. Received: {self.model}"
                )
        except BaseException:
            self._stop_service()
            raise
        internals.run_on_coordinator(self.model)
        self._supervisor = Supervisor(cluster, self.model)
        if self._service:
            self._service.start(self._supervisor.scale)
        _open.add(self)

    @property
    def control_address(self) -> str | None:
        return self._service.address if self._service else None

    @property
    def ps(self) -> list[str]:
        return self._supervisor.cluster.servers

    @property
    def workers(self) -> list[str]:
        return list(self._supervisor.cluster.workers.values())

    def scale(self, ps: Sequence[str] | None = None, workers: Sequence[str] | None = None) -> None:
        """Changes to these whole new lists of addresses, and returns when that is done.

        Call it from a callback, from another thread, or between fits. If it raises, the cluster is
        as it was and training goes on.
        """
        self._supervisor.scale(ps, workers)

    def fit(
        self,
        dataset_fn: Callable[..., tf.data.Dataset],
        epochs: int = 1,
        steps_per_epoch: int | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        *,
        validation_data: Callable[..., tf.data.Dataset] | None = None,
        validation_steps: int | None = None,
        initial_epoch: int = 0,
        verbose: Any = "auto",
    ) -> keras.callbacks.History:
        """Like `Model.fit`. A step is one batch on one worker.

        Args:
            dataset_fn: Makes one worker's batches. It may take a `tf.distribute.InputContext`.
            steps_per_epoch: Without it, an epoch ends when every worker's dataset has.
            callbacks: An `IncrementalCheckpoint` among them is what a lost server is recovered
                from. A method `on_reconnect()` is called before each change of the cluster.
            validation_data: A function like `dataset_fn`.
        """
        epochs = arguments.integer("Trainer", "epochs", epochs, least=0)
        steps, model = _checked_steps("steps_per_epoch", steps_per_epoch), self.model
        validation_steps = _checked_steps("validation_steps", validation_steps)
        hooks = self._callback_list(
            callbacks, verbose, add_history=True, epochs=epochs, steps=steps
        )
        for callback in hooks.callbacks:
            if isinstance(callback, IncrementalCheckpoint):
                self._supervisor.manager = callback.manager
        logs: dict[str, Any] = {}
        step, test_step = (Step(model, self.strategy, training) for training in (True, False))
        with self._supervisor.turn(), self._running(step, dataset_fn, hooks) as feed:
            model.stop_training = False
            hooks.on_train_begin()
            # BackupAndRestore leaves there the epoch that it has restored.
            for epoch in range(getattr(model, "_initial_epoch", None) or initial_epoch, epochs):
                if steps is None and feed.has_ended:
                    feed.rewind()
                with self._surviving():
                    hooks.on_epoch_begin(epoch)
                done, logs = self._run(step, feed, steps, hooks)
                if done and validation_data is not None:
                    found = self._evaluate(test_step, validation_data, validation_steps, hooks)
                    logs |= {f"val_{name}": value for name, value in found.items()}
                if done:
                    with self._surviving():
                        hooks.on_epoch_end(epoch, logs)
                if feed.has_ended and done < (steps or 1):
                    warnings.warn("The input ran out of data. Use `repeat()`.", stacklevel=2)
                    break
                if model.stop_training:
                    break
            with self.strategy.scope():
                model.optimizer.finalize_variable_values(model.trainable_weights)
            hooks.on_train_end(logs)
        return model.history

    def evaluate(
        self,
        dataset_fn: Callable[..., tf.data.Dataset],
        steps: int | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        *,
        verbose: Any = "auto",
    ) -> dict[str, Any]:
        """Returns the loss and metrics by name, over `steps` batches or all of every worker's."""
        steps = _checked_steps("steps", steps)
        hooks = self._callback_list(callbacks, verbose, epochs=1, steps=steps)
        with self._supervisor.turn():
            return self._evaluate(Step(self.model, self.strategy, False), dataset_fn, steps, hooks)

    def close(self) -> None:
        """Closes the control port. The model stays on the servers for as long as it lives."""
        self._stop_service()
        self._supervisor.flight.land()
        _open.discard(self)

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stop_service(self) -> None:
        if self._service:
            self._service.stop()

    def _callback_list(self, callbacks: Any, verbose: Any, **settings: Any) -> Any:
        return keras.callbacks.CallbackList(
            callbacks, add_progbar=verbose != 0, model=self.model, verbose=verbose, **settings
        )

    @contextlib.contextmanager
    def _running(self, step: Step, dataset_fn: Any, hooks: Any) -> Iterator[Feed]:
        supervisor = self._supervisor
        if len(supervisor.flight):
            raise RuntimeError("Trainer: steps are under way. Evaluate at the end of an epoch.")
        feed = Feed(dataset_fn)
        outer, supervisor.callbacks = supervisor.callbacks, hooks.callbacks
        supervisor.feeds.append(feed)
        try:
            supervisor.repair()
            supervisor.await_a_worker()
            feed.spread_over(list(supervisor.cluster.workers))
            step.function(feed)  # which builds the optimizer, before a callback restores it
            yield feed
        except Exception:
            with contextlib.suppress(tf.errors.OpError):
                supervisor.settle()  # so that no step is left half applied
            raise
        finally:
            supervisor.flight.land()
            supervisor.flight.results.clear()
            supervisor.feeds.pop()
            supervisor.callbacks = outer
            feed.rewind()

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        """For callbacks, which fail if they use a server that has just been lost."""
        try:
            yield
        except tf.errors.OpError:
            if not self._supervisor.cluster.lost()[0]:
                raise
            self._supervisor.repair()

    def _evaluate(
        self, step: Step, dataset_fn: Any, steps: int | None, hooks: Any
    ) -> dict[str, Any]:
        with self._running(step, dataset_fn, hooks) as feed:
            self.model.stop_evaluating = False
            hooks.on_test_begin()
            while True:  # afresh after a loss, so that each batch counts once
                before = (self.workers, self._supervisor.restores)
                done, logs = self._run(step, feed, steps, hooks)
                if before == (self.workers, self._supervisor.restores):
                    break
                feed.rewind()
            if not done:
                raise ValueError("Trainer: the dataset to evaluate on is empty.")
            hooks.on_test_end(logs)
        return logs

    def _run(
        self, step: Step, feed: Feed, steps: int | None, hooks: Any
    ) -> tuple[int, dict[str, Any]]:
        """Runs an epoch, and returns its number of steps and its logs."""
        if steps is None and feed.is_endless:
            raise ValueError("Trainer: the dataset repeats for ever, so give the number of steps.")
        supervisor, flight, model = self._supervisor, self._supervisor.flight, self.model
        training = step.training
        begin = hooks.on_train_batch_begin if training else hooks.on_test_batch_begin
        end = hooks.on_train_batch_end if training else hooks.on_test_batch_end
        tally, begun = _Tally(step), 0

        def wants_more() -> bool:
            is_stopped = model.stop_training if training else model.stop_evaluating
            return tally.steps + len(flight) < (steps or math.inf) and not (
                is_stopped or feed.has_ended
            )

        while len(flight) or wants_more():
            supervisor.await_a_worker()
            try:
                supervisor.between_steps(may_scale=training)
                if training and self._controller:
                    self._controller.poll(supervisor)
                while wants_more() and len(flight) < _STEPS_PER_WORKER * len(self.workers):
                    if begun == tally.steps + len(flight):
                        begun += 1
                        begin(begun - 1)
                    feed.spread_over(list(supervisor.cluster.workers))
                    flight.launch(step.function(feed), feed)
                flight.wait()
            except tf.errors.OpError as error:
                supervisor.recover(error)
            while flight.results:
                result, supervisor.failures_in_a_row = flight.results.popleft(), 0
                if result[0] != RAN:
                    feed.end(int(result[0]))
                    continue
                tally.add(result[1:])
                if training and self._controller:
                    self._controller.count_step()
                with self._surviving():
                    end(tally.steps - 1, tally.logs(max_age=_LOG_SECONDS))
        return tally.steps, tally.logs()


class _Tally:
    """The metrics of an epoch so far."""

    def __init__(self, step: Step) -> None:
        self._step, self.steps = step, 0
        self._totals: Any = 0.0
        self._logs: dict[str, Any] = {}
        self._computed_at = -math.inf

    def add(self, metrics: np.ndarray) -> None:
        self.steps += 1
        self._totals = self._totals + metrics

    def logs(self, max_age: float = 0.0) -> dict[str, Any]:
        if self.steps and time.monotonic() - self._computed_at >= max_age:
            self._logs, self._computed_at = self._step.logs(self._totals), time.monotonic()
        return dict(self._logs)


def _checked_steps(argument: str, steps: Any) -> int | None:
    return None if steps is None else arguments.integer("Trainer", argument, steps)
