"""The Keras weight that stands for a table."""

import dataclasses
from typing import Any

import keras
import numpy as np

from tf_embedvar.table import stream
from tf_embedvar.table.anchor import ANCHOR_SHAPE, table_of
from tf_embedvar.table.table import Table


@dataclasses.dataclass(frozen=True, eq=False)
class SavedTable:
    """What `get_weights` holds for a table. It can be pickled, but is not a number."""

    frames: tuple[bytes, ...] = dataclasses.field(repr=False)


class TableWeight(keras.Variable):
    """To a tape it is the table's anchor. To whatever copies or saves weights, it is the table.

    Any route that reaches a stock `Embedding`'s matrix as a variable thus reaches all the rows.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        super().__init__("zeros", ANCHOR_SHAPE, "float32", autocast=False, name="embeddings")
        self.constraint = table.anchor.constraint

    def numpy(self) -> np.ndarray:
        # `set_weights` compares shapes before it calls `assign`.
        return np.full(ANCHOR_SHAPE, SavedTable(tuple(stream.read(self._table.shards))))

    def __array__(self, dtype: Any = None, *, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def assign(self, value: Any) -> None:
        source = table_of(value)
        saved = value.flat[0] if isinstance(value, np.ndarray) and value.size else None
        if isinstance(saved, SavedTable):
            stream.restore(self._table.shards, saved.frames)
        elif source is None:
            raise ValueError(
                f"Layer '{self._table.name}': its weight stands for a whole table, and takes only "
                "another table's weight or what `get_weights` gave for one. Set rows with "
                "`layer.table.insert(ids, values)`, and train them with `tf_embedvar.optimizers`."
            )
        else:
            stream.copy(source.shards, self._table.shards)

    def _initialize_with_initializer(self, initializer: Any) -> None:
        self._initialize(self._table.anchor)

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        if self not in object_map:  # the anchor never changes, and the table copies itself
            super()._copy_trackable_to_cpu(object_map)

    def _trackable_children(self, save_type: str = "checkpoint", **_: Any) -> dict[str, Any]:
        return {"table": self._table} if save_type == "checkpoint" else {}

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        return self._trackable_children().get(name)
