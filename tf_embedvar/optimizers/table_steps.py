"""The tables' share of an optimizer's step, with no Keras base class."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tf_embedvar.optimizers import replicas
from tf_embedvar.optimizers.accumulator import Accumulator
from tf_embedvar.scopes import unscoped
from tf_embedvar.table import update
from tf_embedvar.table.table import Table


@dataclasses.dataclass(frozen=True)
class Treatment:
    """What happens to a gradient before the formula sees it, under Keras's argument names."""

    clipnorm: float | None
    global_clipnorm: float | None
    loss_scale_factor: float | None
    gradient_accumulation_steps: int | None

    @property
    def scale(self) -> float:
        return 1 / ((self.loss_scale_factor or 1) * (self.gradient_accumulation_steps or 1))


class TableSteps(tf.Module):
    """Applies steps to a fixed set of tables, each with its weight decay on or off."""

    def __init__(self, decayed: Mapping[Table, bool], accumulate: bool) -> None:
        super().__init__()
        self.identity = update.new_identity()
        # Tracked, so that a checkpoint finds tables whose layers Keras hides in a list or a dict.
        self.tables = tuple(decayed)
        if accumulate and any(table.shards.layout.is_remote for table in decayed):
            raise ValueError(
                "`gradient_accumulation_steps` cannot be used on parameter servers, where workers "
                "would overwrite each other's sums. Use a larger batch."
            )
        # Outside any strategy: replicas share them, as they do the tables.
        self.accumulators = tuple(unscoped(Accumulator) for _ in decayed if accumulate)
        self._decayed = tuple(decayed.values())

    def apply(
        self,
        step: update.Step,
        packets: update.Packets,
        treatment: Treatment,
        weight_decay: float,
        is_due: Any,
        dense_squared_norm: Callable[[], Any],
    ) -> tf.Tensor:
        """Returns the factor by which `global_clipnorm` shrinks this step's gradients, or 1.

        Under accumulation, the tables are updated only if `is_due`.
        """
        numbers = {table: number for number, table in enumerate(self.tables)}
        for table in packets:
            if table not in numbers:
                raise ValueError(
                    f"Layer '{table.name}' was not among the variables that this optimizer was "
                    "built with. Call `optimizer.build` with all of them, or make a new optimizer."
                )
        decays = [weight_decay * self._decayed[numbers[table]] for table in packets]
        accumulators = {x: self.accumulators[numbers[x]] for x in packets if self.accumulators}

        def on_all(tensors: Any, rate: Any, iterations: Any, is_due: Any, dense: Any) -> tf.Tensor:
            own = dataclasses.replace(step, learning_rate=rate, iterations=iterations)
            return _accumulate(
                dict(zip(packets, tensors, strict=True)),
                accumulators,
                is_due,
                lambda gathered: _train(own, gathered, treatment, decays, dense),
            )

        dense = dense_squared_norm() if treatment.global_clipnorm else None
        tensors = list(packets.values())
        return replicas.once(on_all, tensors, step.learning_rate, step.iterations, is_due, dense)


def _accumulate(
    packets: update.Packets,
    accumulators: Mapping[Table, Accumulator],
    is_due: Any,
    train: Callable[[update.Packets], tf.Tensor],
) -> tf.Tensor:
    if not accumulators:
        return train(packets)
    for table, accumulator in accumulators.items():
        accumulator.add(packets[table])

    def flush() -> tf.Tensor:
        gathered = {table: accumulator.read() for table, accumulator in accumulators.items()}
        for accumulator in accumulators.values():
            accumulator.reset()
        return train(gathered)

    return tf.cond(is_due, flush, lambda: tf.constant(1.0))


def _train(
    step: update.Step,
    packets: update.Packets,
    treatment: Treatment,
    decays: list[float],
    dense_squared_norm: Any,
) -> tf.Tensor:
    shrink = shared = tf.constant(1.0)
    if treatment.clipnorm or treatment.global_clipnorm:
        squares = update.squared_norms(packets, treatment.scale)
    if treatment.clipnorm:
        shrink = _shrink(squares, treatment.clipnorm)
    elif treatment.global_clipnorm:
        total = tf.reduce_sum(squares) + dense_squared_norm
        shrink = shared = _shrink(total, treatment.global_clipnorm)
    update.update(step, packets, treatment.scale * shrink, decays)
    return shared


def _shrink(squared_norm: tf.Tensor, limit: float) -> tf.Tensor:
    # As in Keras, a norm that is not finite gives NaN. The tables then skip their keys.
    return limit / tf.maximum(tf.sqrt(squared_norm), limit) + (squared_norm - squared_norm)
