"""What the two Keras layers share."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from tf_embedvar.layers.grouping import Grouping
from tf_embedvar.table.ids import Ids, Spec
from tf_embedvar.table.table import Table


def _is_kept(ids: Any, mask_value: Any) -> Any:
    if isinstance(mask_value, list):
        columns = tf.unstack(ids, len(mask_value), axis=1)
        return tf.stack(list(map(_is_kept, columns, mask_value)), axis=1)
    if mask_value is None or ids.dtype.is_floating:  # a float is a placeholder: see `is_stand_in`
        return tf.ones_like(ids, tf.bool)
    return tf.not_equal(ids if ids.dtype == tf.string else tf.cast(ids, tf.int64), mask_value)


@keras.saving.register_keras_serializable("tf_embedvar")
class PaddingMask(keras.Operation):
    """True where an id is not padding. `keras.ops.not_equal` does not take strings."""

    def __init__(self, mask_value: Any, name: str | None = None) -> None:
        super().__init__(name=name)
        self.mask_value = mask_value

    def call(self, ids: Any) -> Any:
        return _is_kept(ids, self.mask_value)

    def compute_output_spec(self, ids: Any) -> keras.KerasTensor:
        return keras.KerasTensor(ids.shape, "bool", ragged=ids.ragged)


class LookupLayer(keras.layers.Layer):
    """A layer that is one grouped lookup."""

    def __init__(self, **kwargs: Any) -> None:
        # Weights stay float32 under mixed precision; only the outputs are cast.
        super().__init__(**{"autocast": False, **kwargs})
        self.supports_jit = False
        self.built = True

    def ids_by_table(self, ids: Any) -> list[tuple[Table, Ids]]:
        """Takes apart what the layer is called on: a table and its ids for each feature."""
        raise NotImplementedError

    def _lookup(self, grouping: Grouping, ids: Any, weights: Any) -> Any:
        outputs = grouping.lookup(ids, weights)
        if self.compute_dtype == "float32":
            return outputs
        return tf.nest.map_structure(lambda x: tf.cast(x, self.compute_dtype), outputs)

    def _output_spec(self, grouping: Grouping, ids: Any, weights: Any) -> Any:
        def symbolic(spec: Spec) -> keras.KerasTensor:
            return keras.KerasTensor(tuple(spec.shape), self.compute_dtype, ragged=spec.ragged)

        return tf.nest.map_structure(symbolic, grouping.output_spec(ids, weights))

    def _output_shape(self, grouping: Grouping, input_shape: Any) -> Any:
        unmasked = [dataclasses.replace(use, mask_value=None) for use in grouping.uses]
        ids = keras.tree.map_shape_structure(lambda s: keras.KerasTensor(s, "int64"), input_shape)
        specs = dataclasses.replace(grouping, uses=unmasked).output_spec(ids)
        return tf.nest.map_structure(lambda spec: tuple(spec.shape), specs)

    def _masks(self, grouping: Grouping, ids: Any) -> Any:
        return grouping.masks(ids, lambda x, mask_value: PaddingMask(mask_value)(x))
