"""A dataset's iterators on the workers, which outlast every change of the servers."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_embedvar.distribute.work_queue import Readers


@dataclasses.dataclass(eq=False)
class Pipeline:
    number: int  # as `input_pipeline_id`
    iterator: Any
    tag: tf.Tensor  # on the worker; its steps return it
    readers: Readers
    made_by: Any  # keeps alive the Python functions that the iterator calls
    has_ended: bool = False


def _takes_context(dataset_fn: Callable[..., Any]) -> bool:
    first = next(iter(inspect.signature(dataset_fn).parameters.values()), None)
    return first is not None and (first.default is first.empty or "context" in first.name)


class Feed:
    """There is a pipeline for each worker. One whose worker goes starts again on another."""

    def __init__(self, dataset_fn: Any) -> None:
        if not callable(dataset_fn):
            raise TypeError(
                "Trainer: each worker makes its own dataset, so pass a function that returns one. "
                f"Received: {dataset_fn!r}"
            )
        self._dataset_fn = dataset_fn
        self._tags = itertools.count()
        self._by_tag: dict[int, Pipeline] = {}
        self._count = 0
        self.pipelines: dict[str, list[Pipeline]] = {}  # by the device of their worker
        self.element_spec: Any = None
        self.is_endless = True

    @property
    def has_ended(self) -> bool:
        return bool(self.pipelines) and all(x.has_ended for x in self._all())

    def end(self, tag: int) -> None:
        if tag in self._by_tag:
            self._by_tag[tag].has_ended = True

    def spread_over(self, workers: Sequence[str]) -> None:
        if not self.pipelines:
            self._count = len(workers)
        orphans = [x for gone in self.pipelines.keys() - workers for x in self._drop(gone)]
        numbers = [x.number for x in orphans if not x.has_ended]
        for worker in (worker for worker in workers if worker not in self.pipelines):
            busiest = max(self.pipelines.values(), key=len, default=[])
            if not numbers and len(busiest) > 1:
                numbers.append(self._close(busiest.pop()).number)
            number = numbers.pop() if numbers else len(self._all()) % self._count
            self.pipelines[worker] = [self._open(worker, number)]
        for number in numbers:
            worker = min(workers, key=lambda x: len(self.pipelines[x]))
            self.pipelines[worker].append(self._open(worker, number))

    def rewind(self) -> None:
        for worker in list(self.pipelines):
            self._drop(worker)

    def _all(self) -> list[Pipeline]:
        return [pipeline for own in self.pipelines.values() for pipeline in own]

    def _drop(self, worker: str) -> list[Pipeline]:
        return [self._close(pipeline) for pipeline in self.pipelines.pop(worker)]

    def _close(self, pipeline: Pipeline) -> Pipeline:
        pipeline.readers.close()
        self._by_tag = {tag: x for tag, x in self._by_tag.items() if x is not pipeline}
        return pipeline

    def _open(self, worker: str, number: int) -> Pipeline:
        context = tf.distribute.InputContext(self._count, number)

        def make() -> tuple[tf.data.Dataset, tf.Tensor]:
            dataset = self._dataset_fn(*[context] * _takes_context(self._dataset_fn))
            if not isinstance(dataset, tf.data.Dataset):
                raise TypeError(f"Trainer: `dataset_fn` must return a Dataset. Received: {dataset}")
            return dataset, dataset.cardinality()

        with Readers() as readers:
            traced = tf.function(make, autograph=False).get_concrete_function()
        tag = next(self._tags)
        with tf.device(worker):
            dataset, cardinality = traced()
            self._by_tag[tag] = Pipeline(
                number, iter(dataset), tf.identity(np.float32(tag)), readers, traced
            )
        self.element_spec = dataset.element_spec
        self.is_endless &= int(cardinality) == tf.data.INFINITE_CARDINALITY
        return self._by_tag[tag]
