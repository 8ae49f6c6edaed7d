"""Turns users' ids into int64 keys."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_embedvar.arguments import INT64_MAX
from tf_embedvar.internals import in_symbolic_scope

Ids = Any  # a dense, ragged or sparse tensor, or anything that converts to a dense one


@dataclasses.dataclass(frozen=True)
class Spec:
    """What is known of a tensor before it is computed."""

    shape: tf.TensorShape
    dtype: tf.DType
    ragged: bool = False
    sparse: bool = False

    @classmethod
    def of(cls, tensor: Any) -> "Spec":
        """Describes a TensorFlow tensor or a symbolic Keras one."""
        return cls(
            tf.TensorShape(tensor.shape),
            tf.as_dtype(tensor.dtype),
            isinstance(tensor, tf.RaggedTensor) or getattr(tensor, "ragged", False),
            isinstance(tensor, tf.SparseTensor) or getattr(tensor, "sparse", False),
        )


def as_tensor(value: Any) -> Any:
    if isinstance(value, tf.Tensor | tf.RaggedTensor | tf.SparseTensor):
        return value
    if isinstance(value, range):
        value = np.array(value, np.int64)
    tensor = tf.convert_to_tensor(value)
    if isinstance(value, list | tuple) and tensor.shape.num_elements() == 0:
        return tf.cast(tensor, tf.int64)  # an empty list would be float
    return tensor


def map_values(function: Callable[[tf.Tensor], tf.Tensor], tensor: Any) -> Any:
    """Applies `function` to the values of a dense, ragged or sparse tensor."""
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.with_flat_values(function(tensor.flat_values))
    if isinstance(tensor, tf.SparseTensor):
        mapped = tensor.with_values(function(tensor.values))
        mapped.set_shape(tensor.shape)
        return mapped
    return function(tensor)


def is_stand_in(dtype: tf.DType) -> bool:
    """Whether ids are placeholders that will never be computed.

    To rebuild a subclassed model on loading, Keras calls it on float32 placeholders, whatever its
    inputs really are.
    """
    return dtype.is_floating and in_symbolic_scope()


def check_dtype(owner: str, dtype: tf.DType) -> None:
    if not (dtype.is_integer or dtype == tf.string or is_stand_in(dtype)):
        raise TypeError(
            f"{owner}: `ids` must be integers or strings, since floats cannot tell large ids "
            "apart. Keras casts to float32 unless told otherwise: start the model with "
            f"`keras.Input(shape, dtype='int64')`. Received: ids.dtype={dtype.name}"
        )


def _dense_keys(ids: tf.Tensor) -> tf.Tensor:
    if ids.dtype == tf.string:
        return tf.strings.to_hash_bucket_fast(ids, INT64_MAX)
    return tf.cast(ids, tf.int64)


def as_keys(owner: str, ids: Ids) -> Any:
    """Returns int64 keys in the structure of `ids`."""
    ids = as_tensor(ids)
    if ids.dtype == tf.int64:
        return ids
    check_dtype(owner, ids.dtype)
    return map_values(_dense_keys, ids)


def key_of(one_id: int | str) -> int:
    if isinstance(one_id, int):
        return one_id
    with tf.init_scope():
        return int(_dense_keys(tf.constant(one_id)))
