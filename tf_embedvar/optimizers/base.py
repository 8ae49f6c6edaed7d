"""Teaches a Keras optimizer to train tables."""

import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from tf_embedvar.internals import no_autograph
from tf_embedvar.optimizers import replicas
from tf_embedvar.optimizers.table_steps import TableSteps, Treatment
from tf_embedvar.table.anchor import packets_of, table_of
from tf_embedvar.table.table import Table
from tf_embedvar.table.update import Step


class VariableList:
    """Variables that Keras must not take for an optimizer's own, as it would if it saw a list."""

    def __init__(self, variables: Sequence[Any]) -> None:
        self.variables = list(variables)


def paired(optimizer: Any, grads: Sequence[Any], variables: Any) -> list[tuple[Any, Any]]:
    """Pairs gradients with variables as `Optimizer.apply` does, and builds the optimizer."""
    if variables is None and not optimizer.built:
        raise ValueError("Pass `trainable_variables`, or call `optimizer.build` with them first.")
    variables = optimizer._built_with.variables if variables is None else list(variables)
    if len(grads) != len(variables):
        raise ValueError(
            f"Each variable needs one gradient. Received: {len(grads)} gradients for "
            f"{len(variables)} variables."
        )
    if not optimizer.built:
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(variables)
    return list(zip(grads, variables, strict=True))


def without_missing(pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    missing = [getattr(v, "path", v.name) for gradient, v in pairs if gradient is None]
    if len(missing) == len(pairs):
        raise ValueError("No gradients provided for any variable.")
    if missing:
        warnings.warn(f"Gradients do not exist for variables {missing}.", stacklevel=2)
    return [pair for pair in pairs if pair[0] is not None]


class TableOptimizer(keras.optimizers.Optimizer):
    """Goes before a Keras optimizer among a class's bases, and leaves that the dense weights."""

    # The formula in custom_ops/core/optimizer.cc, and the attributes that it reads.
    formula: ClassVar[str]
    formula_settings: ClassVar[tuple[str, ...]]

    @no_autograph
    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        weights = {table: v for v in variables if (table := table_of(v))}
        if weights and self.use_ema:
            raise ValueError(
                f"Layer '{next(iter(weights)).name}': `use_ema` cannot average a table. Average "
                "the dense weights alone, with `ev.optimizers.Split(dense=..., tables=...)`."
            )
        super().build([variable for variable in variables if not table_of(variable)])
        self._built_with = VariableList(variables)
        self._table_steps = TableSteps(
            {table: not self._is_excluded_from_weight_decay(v) for table, v in weights.items()},
            accumulate=bool(self.gradient_accumulation_steps),
        )

    @no_autograph
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        if len(grads) == 0:
            return
        dense = []
        packets: dict[Table, tf.Tensor] = {}
        for gradient, variable in without_missing(paired(self, grads, trainable_variables)):
            table = table_of(variable)
            if table is None:
                dense.append((gradient, variable))
            elif table in packets:  # listed twice: the gradients add up, into one update
                packets[table] = tf.concat([packets[table], packets_of(table, gradient)], 0)
            else:
                packets[table] = packets_of(table, gradient)

        if packets and self.global_clipnorm and replicas.count() > 1:
            dense = [(replicas.averaged(gradient), variable) for gradient, variable in dense]
        if packets:
            shrink = self._table_steps.apply(
                self._step(),
                packets,
                self._treatment(),
                float(self.weight_decay or 0),
                self._is_due(),
                lambda: self._squared_norm(dense),
            )
            if self.global_clipnorm:
                dense = [self._shrunk(gradient, variable, shrink) for gradient, variable in dense]
        if dense:
            super().apply(*map(list, zip(*dense, strict=True)))
        else:
            self._iterations.value.assign_add(1)

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        for name, accumulator in self._accumulators_by_name().items():
            store[name] = accumulator.read()

    def load_own_variables(self, store: Any) -> None:
        names = list(store.keys())
        accumulators = self._accumulators_by_name()
        super().load_own_variables({n: store[n] for n in names if not n.startswith("table_")})
        for name, accumulator in accumulators.items():
            accumulator.reset(store[name] if name in names else None)

    def _accumulators_by_name(self) -> dict[str, Any]:
        accumulators = self._table_steps.accumulators if self.built else ()
        return {f"table_{number}": accumulator for number, accumulator in enumerate(accumulators)}

    def _step(self) -> Step:
        return Step(
            self.formula,
            {name: float(getattr(self, name)) for name in self.formula_settings},
            self._table_steps.identity,
            tf.cast(tf.convert_to_tensor(self.learning_rate), tf.float32),
            tf.cast(tf.convert_to_tensor(self.iterations), tf.int64),
            float(self.clipvalue or 0),
        )

    def _treatment(self) -> Treatment:
        return Treatment(
            self.clipnorm,
            self.global_clipnorm,
            self.loss_scale_factor,
            self.gradient_accumulation_steps,
        )

    def _is_due(self) -> Any:
        steps = self.gradient_accumulation_steps
        return not steps or (self._iterations + 1) % steps == 0

    def _accumulated(self, variable: Any) -> Any:
        return self._accumulated_gradients[self._get_variable_index(variable)]

    def _squared_norm(self, dense: list[tuple[Any, Any]]) -> Any:
        """Of the dense gradients as Keras will clip them: unscaled, accumulated and averaged."""
        total = 0.0
        for gradient, variable in dense:
            if self._overwrite_variable_with_gradient(variable):
                continue
            gradient = keras.ops.divide(gradient, (self.loss_scale_factor or 1) / replicas.count())
            if steps := self.gradient_accumulation_steps:
                gradient = (gradient + self._accumulated(variable)) / steps
            total += tf.cast(keras.ops.sum(keras.ops.square(gradient)), tf.float32)
        return total

    def _shrunk(self, gradient: Any, variable: Any, shrink: tf.Tensor) -> tuple[Any, Any]:
        """Clips by the norm that includes the tables, which leaves Keras nothing to clip."""
        if self._overwrite_variable_with_gradient(variable):
            return gradient, variable
        shrink = tf.cast(shrink, gradient.dtype)
        if self.gradient_accumulation_steps:
            self._accumulated(variable).assign(self._accumulated(variable) * shrink)
        return tf.scalar_mul(shrink, gradient), variable
