"""The native table behind a `Table`: its lifetime, and its place in a SavedModel."""

import uuid
from typing import Any

import tensorflow as tf

from tf_embedvar.table import stream
from tf_embedvar.table.library import ops
from tf_embedvar.table.options import Options
from tf_embedvar.table.origin import Origin


class Resource(tf.saved_model.experimental.TrackableResource):
    """A named resource in host memory, on the task of the enclosing `tf.device`, if there is one.

    It is destroyed with this object. No lookup or update ever creates it, so a table that is lost
    gives an error and never a fresh, empty table.
    """

    def __init__(self, name: str, origin: Origin, options: Options) -> None:
        self.name, self.width, self.options = name, origin.width, options
        self.closed = False
        with tf.init_scope():
            super().__init__(device="CPU:0")
            self._create(self.handle, origin, options)

    def blank_twin(self) -> "Resource":
        """Returns a table like this one, to be restored into."""
        return Resource(self.name, Origin.blank(self.width), self.options)

    def close(self) -> None:
        with tf.init_scope():
            self._destroy_resource()
        self.closed = True

    @property
    def handle(self) -> tf.Tensor:
        if self.closed:
            raise ValueError(f"Table '{self.name}' was closed. Make a new layer.")
        return self.resource_handle

    def _create(self, handle: tf.Tensor, origin: Origin, options: Options) -> None:
        numbers = options.numbers()
        ops.embed_var_create(
            handle,
            self.name,
            origin.seed,
            origin.by_remainder,
            origin.sample,
            option_names=list(numbers),
            option_values=tf.constant(list(map(float, numbers.values())), tf.float64),
            ssd_path=options.storage.ssd_path or "",
            mmap_path=options.storage.mmap_path or "",
        )

    def _create_for_export(self, handle: tf.Tensor) -> None:
        self._create(handle, Origin.blank(self.width), self.options.for_lookups())

    def _create_resource(self) -> tf.Tensor:
        if tf.executing_eagerly():
            return ops.embed_var_handle()
        # An export. A session runs the op again and again, and must get the same table each time.
        handle = ops.embed_var_handle(shared_name=uuid.uuid4().hex)
        self._create_for_export(handle)
        return handle

    def _destroy_resource(self) -> None:
        tf.raw_ops.DestroyResourceOp(resource=self.resource_handle, ignore_lookup_error=True)

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {"frames": stream.read_all(self.handle, values_only=True)}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> Any:
        # For a session, this is the first of the table's functions that its loader runs.
        self._create_for_export(self.handle)
        return stream.restore_all(self.handle, restored_tensors["frames"])
