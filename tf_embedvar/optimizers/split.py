"""One optimizer for the dense weights, and others for the tables."""

from collections.abc import Sequence
from typing import Any

import keras

from tf_embedvar.internals import no_autograph
from tf_embedvar.optimizers.base import TableOptimizer, VariableList, paired, without_missing
from tf_embedvar.optimizers.standard import serializable
from tf_embedvar.table.anchor import table_of


@serializable
class Split(keras.optimizers.Optimizer):
    """Trains the dense weights with any Keras optimizer, and the tables with ours.

    >>> optimizer = Split(dense=keras.optimizers.Lion(1e-4), tables=Adagrad(0.05))

    Each part clips and accumulates its own share. `learning_rate` is that of `dense`, so callbacks
    that set it leave the tables' rates alone; give those a schedule.

    Args:
        dense: A Keras optimizer, or its name.
        tables: One of `tf_embedvar.optimizers`, or a dict of them by layer name.
        name: The optimizer's name.
    """

    def __init__(self, dense: Any, tables: Any, name: str | None = None) -> None:
        super().__init__(learning_rate=0.0, name=name)
        self.dense = keras.optimizers.get(dense)
        if self.dense is None or isinstance(self.dense, keras.optimizers.LossScaleOptimizer):
            raise ValueError(
                "Split: `dense` must be a Keras optimizer. To scale the loss, put the whole Split "
                f"in the LossScaleOptimizer. Received: dense={dense}"
            )
        for_tables = list(tables.values()) if isinstance(tables, dict) else [tables]
        if not all(isinstance(part, TableOptimizer) for part in for_tables):
            raise TypeError(
                "Split: `tables` must be one of `tf_embedvar.optimizers`, or a dict of them by "
                f"layer name; a stock optimizer cannot train a table. Received: tables={tables}"
            )
        self.tables = tables
        # A tuple, because Keras hides lists and dicts from tf.train.Checkpoint.
        self.parts = tuple(dict.fromkeys([self.dense, *for_tables]))
        factors = {part.loss_scale_factor for part in self.parts}
        if len(factors) > 1:
            raise ValueError(
                "Split: there is one loss, so all parts need the same `loss_scale_factor`. "
                f"Received: {factors}"
            )
        self.loss_scale_factor = factors.pop()

    @no_autograph
    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        for part, pairs in self._shares([(None, variable) for variable in variables]).items():
            part.build([variable for _, variable in pairs])
        self._built_with = VariableList(variables)
        super().build([])

    @no_autograph
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        if len(grads) == 0:
            return
        pairs = without_missing(paired(self, grads, trainable_variables))
        for part, share in reversed(self._shares(pairs).items()):
            part.apply(*map(list, zip(*share, strict=True)))
        self._iterations.value.assign_add(1)

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        for part, pairs in self._shares([(None, variable) for variable in var_list]).items():
            part.finalize_variable_values([variable for _, variable in pairs])

    def _shares(self, pairs: list[tuple[Any, Any]]) -> dict[Any, list[tuple[Any, Any]]]:
        shares: dict[Any, list[tuple[Any, Any]]] = {part: [] for part in self.parts}
        for gradient, variable in pairs:
            shares[self._part_for(variable)].append((gradient, variable))
        return {part: share for part, share in shares.items() if share}

    def _part_for(self, variable: Any) -> Any:
        table = table_of(variable)
        if table is None:
            return self.dense
        if not isinstance(self.tables, dict):
            return self.tables
        if table.name not in self.tables:
            raise ValueError(
                f"Split: `tables` has no optimizer for layer '{table.name}'. Add one under that "
                f"name. Received: the names {list(self.tables)}"
            )
        return self.tables[table.name]

    @property
    def variables(self) -> list[Any]:
        return [*self._variables, *(variable for part in self.parts for variable in part.variables)]

    @property
    def learning_rate(self) -> Any:
        return self.dense.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        self.dense.learning_rate = value

    @property
    def loss_scale_factor(self) -> float | None:
        return self.dense.loss_scale_factor

    @loss_scale_factor.setter
    def loss_scale_factor(self, value: float | None) -> None:
        for part in getattr(self, "parts", ()):
            part.loss_scale_factor = value

    def set_weights(self, weights: Sequence[Any]) -> None:
        for variable, weight in zip(self.variables, weights, strict=True):
            variable.assign(weight)

    def get_config(self) -> dict[str, Any]:
        numbers = {part: number for number, part in enumerate(self.parts)}
        return {
            "name": self.name,
            "parts": [keras.optimizers.serialize(part) for part in self.parts],
            "tables": [[name, numbers[part]] for name, part in self.tables.items()]
            if isinstance(self.tables, dict)
            else numbers[self.tables],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Split":
        parts = [keras.optimizers.deserialize(part, custom_objects) for part in config["parts"]]
        tables = config["tables"]
        tables = (
            parts[tables] if isinstance(tables, int) else {name: parts[n] for name, n in tables}
        )
        return cls(parts[0], tables, name=config["name"])
