"""Streams tables into and out of `tf.train.Checkpoint`."""

import collections
import contextlib
import contextvars
import secrets
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from tf_embedvar.internals import Trackable, register_checkpoint_saver
from tf_embedvar.table import stream
from tf_embedvar.table.library import ops
from tf_embedvar.table.resource import Resource

_PACKAGE, _SAVER = "tf_embedvar", "Table"
EXPORTED = "/.ATTRIBUTES/frames"  # ends a table's key in the variables of a SavedModel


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
        stream.copy(self.resource.handle, object_map[self].resource.handle)


class Follower:
    """Makes the tables that it saves or restores record their changes, for as long as it lives."""

    def __init__(self) -> None:
        self.id = secrets.randbits(62) + 1
        self.delta = False
        self.tables: weakref.WeakSet[StreamedRows] = weakref.WeakSet()
        weakref.finalize(self, _unfollow, self.id, self.tables).atexit = False

    @contextlib.contextmanager
    def following(self, delta: bool = False) -> Iterator[None]:
        """Applies to checkpoints written or read inside it. With `delta`, they get the changes."""
        self.delta, token = delta, _follower.set(self)
        try:
            yield
        finally:
            _follower.reset(token)


_follower: contextvars.ContextVar[Follower | None] = contextvars.ContextVar(
    "follower", default=None
)


def _unfollow(follower: int, tables: Iterable[StreamedRows]) -> None:
    # A table that is collected along with its follower may be gone already.
    for resource in [rows.resource for rows in tables if not rows.resource.closed]:
        with tf.init_scope(), contextlib.suppress(tf.errors.FailedPreconditionError):
            ops.embed_var_unfollow(resource.handle, follower)


def _follow(tables: dict[str, StreamedRows]) -> tuple[int, bool]:
    follower = _follower.get()
    if follower is None:
        return 0, False
    follower.tables.update(tables.values())
    return follower.id, follower.delta


def _by_device(tables: dict[str, StreamedRows]) -> Iterator[tuple[str, list[str], list[tf.Tensor]]]:
    keys_by_device = collections.defaultdict(list)
    for key, rows in tables.items():
        keys_by_device[rows.resource.handle.device].append(key)
    for device, keys in keys_by_device.items():
        yield device, keys, [tables[key].resource.handle for key in keys]


def _save(trackables: dict[str, StreamedRows], file_prefix: tf.Tensor) -> list[tf.Tensor]:
    """Each task writes one bundle, which TensorFlow then merges into the checkpoint."""
    prefix = tf.strings.regex_replace(file_prefix, f"-{_PACKAGE}.{_SAVER}$", "")
    follower, delta = _follow(trackables)
    parts: list[tf.Tensor] = []
    for device, keys, handles in _by_device(trackables):
        part = tf.strings.join([file_prefix, f"_{len(parts)}"])
        with tf.device(device):
            saved = ops.embed_var_save(prefix, keys, follower, handles, part, delta)
            with tf.control_dependencies([saved]):
                parts.append(tf.identity(part))
    return parts


def read_exported(prefix: Any, key: str) -> tf.Tensor:
    return tf.raw_ops.RestoreV2(
        prefix=prefix, tensor_names=[key], shape_and_slices=[""], dtypes=[tf.string]
    )[0]


def _restore(trackables: dict[str, StreamedRows], merged_prefix: tf.Tensor) -> None:
    streamed = {}
    for key, rows in trackables.items():
        if key.endswith(EXPORTED):
            stream.restore_all(rows.resource.handle, read_exported(merged_prefix, key))
        else:
            streamed[key] = rows
    follower, _ = _follow(streamed)
    for device, keys, handles in _by_device(streamed):
        with tf.device(device):
            ops.embed_var_restore(merged_prefix, keys, follower, handles, resize=False)


register_checkpoint_saver(
    package=_PACKAGE,
    name=_SAVER,
    predicate=lambda trackable: isinstance(trackable, StreamedRows),
    save_fn=_save,
    restore_fn=_restore,
)
