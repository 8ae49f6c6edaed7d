"""A dataset's iterators on the workers, which outlast every change of the servers."""

import collections
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_embedvar.distribute.work_queue import Readers, WorkQueue


@dataclasses.dataclass(eq=False)
class Pipeline:
    number: int  # as `input_pipeline_id`
    iterator: Any
    tag: tf.Tensor  # on the worker; its steps return it
    readers: Readers
    made_by: Any  # keeps alive the Python functions that the iterator calls
    has_ended: bool = False


class Position(NamedTuple):
    pipelines: int
    batches: collections.Counter[int]  # that each has given to steps that ended
    queues: dict[WorkQueue, str]


def _takes_context(dataset_fn: Callable[..., Any]) -> bool:
    first = next(iter(inspect.signature(dataset_fn).parameters.values()), None)
    return first is not None and (first.default is first.empty or "context" in first.name)


def require_function(argument: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(
            "Trainer: each worker makes its own dataset, so pass a function that returns one. "
            f"Received: {argument} of type {type(value).__name__}"
        )


class Feed:
    """There is a pipeline for each worker. One whose worker goes is opened again on another.

    Args:
        dataset_fn: Makes a pipeline's dataset.
        is_one_pass: Whether each batch is to be used once. A pipeline that is opened again then
            skips those that were, and a worker that joins later gets none.
    """

    def __init__(self, dataset_fn: Any, is_one_pass: bool) -> None:
        require_function("dataset_fn", dataset_fn)
        self._dataset_fn, self._is_one_pass = dataset_fn, is_one_pass
        self._tags = itertools.count()
        self._by_tag: dict[int, Pipeline] = {}
        self._count, self._batches = 0, collections.Counter[int]()
        self._owed: list[int] = []  # the pipelines that have no worker
        self._queues: dict[WorkQueue, None] = {}
        self.pipelines: dict[str, list[Pipeline]] = {}  # by the device of their worker
        self.element_spec: Any = None
        self.is_endless = True

    @property
    def has_ended(self) -> bool:
        return self._count > 0 and not self._owed and all(x.has_ended for x in self._all())

    @property
    def can_resume(self) -> bool:
        return self._is_one_pass or bool(self._queues)

    def note(self, tag: int, had_batch: bool) -> None:
        """Takes in that a step has ended."""
        pipeline = self._by_tag[tag]
        pipeline.has_ended |= not had_batch
        self._batches[pipeline.number] += had_batch
        pipeline.readers.note_step(is_last=not had_batch)

    def position(self) -> Position:
        return Position(self._count, self._batches.copy(), {x: x.serialize() for x in self._queues})

    def go_to(self, position: Position) -> None:
        self.rewind()
        self._count, self._batches = position.pipelines, position.batches.copy()
        self._owed = list(range(self._count))
        for queue, state in position.queues.items():
            queue.deserialize(state)

    def rewind(self) -> None:
        self.reopen()
        self._count, self._batches, self._owed, self._by_tag = 0, collections.Counter(), [], {}

    def reopen(self) -> None:
        for worker in list(self.pipelines):
            self._give_up(*self.pipelines.pop(worker))

    def spread_over(self, workers: Sequence[str]) -> None:
        """If a worker fails meanwhile, a later call finishes the work."""
        if not self._count:
            self._count, self._owed = len(workers), list(range(len(workers)))
        for gone in self.pipelines.keys() - workers:
            self._give_up(*self.pipelines.pop(gone))
        for worker in (worker for worker in workers if worker not in self.pipelines):
            busiest = max(self.pipelines.values(), key=len, default=[])
            if not self._owed and len(busiest) > 1:
                self._give_up(busiest.pop())
            if not self._owed and (self._queues or not self._is_one_pass):
                self._owed.append(len(self._all()) % self._count)
            if self._owed:
                self._open(worker)
        while self._owed:
            self._open(min(workers, key=lambda x: len(self.pipelines[x])))

    def _all(self) -> list[Pipeline]:
        return [pipeline for own in self.pipelines.values() for pipeline in own]

    def _give_up(self, *pipelines: Pipeline) -> None:
        for pipeline in pipelines:
            pipeline.readers.close()
            pipeline.iterator = pipeline.made_by = None
            self._owed += [pipeline.number] * (not pipeline.has_ended)

    def _open(self, worker: str) -> None:
        number = self._owed[0]
        context = tf.distribute.InputContext(self._count, number)

        def make() -> tuple[tf.data.Dataset, tf.Tensor]:
            dataset = self._dataset_fn(*[context] * _takes_context(self._dataset_fn))
            if not isinstance(dataset, tf.data.Dataset):
                raise TypeError(f"Trainer: `dataset_fn` must return a Dataset. Received: {dataset}")
            if self._is_one_pass and self._batches[number] and not readers.queues:
                dataset = dataset.skip(self._batches[number])
            return dataset, dataset.cardinality()

        with Readers() as readers:
            traced = tf.function(make, autograph=False).get_concrete_function()
        tag = next(self._tags)
        with tf.device(worker):
            dataset, cardinality = traced()
            pipeline = Pipeline(
                number, iter(dataset), tf.identity(np.float64(tag)), readers, traced
            )
        self.is_endless &= int(cardinality) == tf.data.INFINITE_CARDINALITY
        self.element_spec, self._by_tag[tag] = dataset.element_spec, pipeline
        self._queues |= dict.fromkeys(readers.queues.values())
        self.pipelines.setdefault(worker, []).append(pipeline)
        del self._owed[0]
