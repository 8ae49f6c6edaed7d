"""Streams tables into and out of `tf.train.Checkpoint`."""

import collections
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_embedvar.internals import Trackable, register_checkpoint_saver
from tf_embedvar.table import stream
from tf_embedvar.table.library import ops
from tf_embedvar.table.resource import Resource


class StreamedRows(Trackable):
    """Stands for a table in a checkpoint.

    Only a registered saver learns the file's name, and so can write in bounded memory. A SavedModel
    must not use one: without this package, its loader would skip the table with a mere warning.
    """

    def __init__(self, resource: Resource) -> None:
        self.resource = resource

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        """Takes the copy that an asynchronous checkpoint writes while training goes on."""
        if self not in object_map:
            object_map[self] = StreamedRows(self.resource.blank_twin())
        stream.restore_all(object_map[self].resource.handle, stream.read_all(self.resource.handle))


def _by_device(tables: dict[str, StreamedRows]) -> Iterator[tuple[str, list[str], list[tf.Tensor]]]:
    keys_by_device = collections.defaultdict(list)
    for key, rows in tables.items():
        keys_by_device[rows.resource.handle.device].append(key)
    for device, keys in keys_by_device.items():
        yield device, keys, [tables[key].resource.handle for key in keys]


def _save(trackables: dict[str, StreamedRows], file_prefix: tf.Tensor) -> list[tf.Tensor]:
    """Each task writes one bundle, which TensorFlow then merges into the checkpoint."""
    prefixes: list[tf.Tensor] = []
    for device, keys, handles in _by_device(trackables):
        prefix = tf.strings.join([file_prefix, f"_{len(prefixes)}"])
        with (
            tf.device(device),
            tf.control_dependencies([ops.embed_var_save(prefix, keys, handles)]),
        ):
            prefixes.append(tf.identity(prefix))
    return prefixes


def _restore(trackables: dict[str, StreamedRows], merged_prefix: tf.Tensor) -> None:
    streamed = {}
    for key, rows in trackables.items():
        if key.endswith("/.ATTRIBUTES/frames"):  # the variables of a SavedModel
            (frames,) = tf.raw_ops.RestoreV2(
                prefix=merged_prefix, tensor_names=[key], shape_and_slices=[""], dtypes=[tf.string]
            )
            stream.restore_all(rows.resource.handle, frames)
        else:
            streamed[key] = rows
    for device, keys, handles in _by_device(streamed):
        with tf.device(device):
            ops.embed_var_restore(merged_prefix, keys, handles)


register_checkpoint_saver(
    package="tf_embedvar",
    name="Table",
    predicate=lambda trackable: isinstance(trackable, StreamedRows),
    save_fn=_save,
    restore_fn=_restore,
)
