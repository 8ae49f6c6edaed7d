"""One native table: its lifetime, and its place in a SavedModel."""

import uuid
from typing import Any

import numpy as np
import tensorflow as tf

from tf_embedvar.table import stream
from tf_embedvar.table.exporting import Export, current_export
from tf_embedvar.table.library import ops
from tf_embedvar.table.options import Options
from tf_embedvar.table.origin import Origin


class Resource(tf.saved_model.experimental.TrackableResource):
    """A named resource in host memory, on the task of the enclosing `tf.device`, if there is one.

    It is destroyed with this object. No lookup or update ever creates it, so a table that is lost
    gives an error and never a fresh, empty table.
    """

    def __init__(self, name: str, width: int, options: Options) -> None:
        self.name, self.width, self.options = name, width, options
        self.closed = False
        with tf.init_scope():
            super().__init__(device="CPU:0")
            self.handle  # noqa: B018 - made now, under the caller's device

    def create(self, origin: Origin) -> "Resource":
        with tf.init_scope():
            self._create(self.handle, origin, self.options)
        return self

    def close(self) -> None:
        with tf.init_scope():
            self._destroy_resource()
        self.abandon()

    def abandon(self) -> None:
        """Closes it without a word to its server, which is lost."""
        self.closed = True

    @property
    def handle(self) -> tf.Tensor:
        if self.closed:
            raise ValueError(f"Table '{self.name}' was closed. Make a new layer.")
        return self.resource_handle

    @handle.setter
    def handle(self, renamed: tf.Tensor) -> None:
        self._resource_handle = renamed

    def _create(self, handle: tf.Tensor, origin: Origin, options: Options) -> None:
        numbers = options.numbers()
        ops.embed_var_create(
            handle,
            self.name,
            np.int64(origin.seed),
            np.bool_(origin.by_remainder),
            origin.sample,
            option_names=list(numbers),
            option_values=tf.constant(list(map(float, numbers.values())), tf.float64),
            ssd_path=options.storage.ssd_path or "",
            mmap_path=options.storage.mmap_path or "",
        )

    @property
    def exported_options(self) -> Options:
        return self.options.for_lookups((current_export() or Export()).quantize)

    def _create_for_export(self, handle: tf.Tensor) -> None:
        self._create(handle, Origin.blank(self.width), self.exported_options)

    def _create_resource(self) -> tf.Tensor:
        if tf.executing_eagerly():
            return ops.embed_var_handle()
        # An export. A session runs the op again and again, and must get the same table each time.
        handle = ops.embed_var_handle(shared_name=uuid.uuid4().hex)
        self._create_for_export(handle)
        return handle

    def _destroy_resource(self) -> None:
        if not self.closed:
            tf.raw_ops.DestroyResourceOp(resource=self.resource_handle, ignore_lookup_error=True)

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {"frames": stream.read_values(self.handle, self.exported_options.row_type)}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> Any:
        # For a session, this is the first of the table's functions that its loader runs.
        self._create_for_export(self.handle)
        frames = restored_tensors["frames"]
        return ops.embed_var_restore_frames(self.handle, frames, first=True, last=True)
