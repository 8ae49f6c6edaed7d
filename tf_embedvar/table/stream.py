"""The row stream: a whole table as a sequence of self-checking frames of bounded size."""

from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf

from tf_embedvar.arguments import INT64_MAX
from tf_embedvar.table.library import ops
from tf_embedvar.table.rows import Rows

FRAME_BYTES = 4 << 20
_START = (0, 0, 0, 0)


def read(handle: tf.Tensor, max_bytes: int = FRAME_BYTES) -> Iterator[bytes]:
    """Yields a table's frames. The table may be trained meanwhile."""
    cursor = _START
    while not cursor[-1]:
        frames, next_cursor = ops.embed_var_read_frames(
            handle, cursor, max_frames=1, max_bytes=max_bytes, values_only=False
        )
        cursor = next_cursor.numpy()
        yield from frames.numpy()


def restore(handle: tf.Tensor, frames: Iterable[bytes]) -> None:
    """Replaces a table's contents. If it fails after the first frame, the table refuses use."""
    first = True
    for frame in frames:
        ops.embed_var_restore_frames(handle, frame, first=first, last=False)
        first = False
    ops.embed_var_restore_frames(handle, [], first=first, last=True)


def read_all(handle: tf.Tensor, values_only: bool = False) -> tf.Tensor:
    """Returns all of a table's frames in one tensor. Unlike `read`, it works in a graph."""
    return ops.embed_var_read_frames(
        handle, _START, max_frames=INT64_MAX, max_bytes=FRAME_BYTES, values_only=values_only
    ).frames


def restore_all(handle: tf.Tensor, frames: tf.Tensor) -> tf.Operation:
    return ops.embed_var_restore_frames(handle, frames, first=True, last=True)


def decode(frame: bytes) -> Rows:
    keys, frequencies, versions, values, slots, names, widths = (
        tensor.numpy() for tensor in ops.embed_var_decode_frame(frame)
    )
    count = len(values)
    pieces = np.split(slots, np.cumsum(widths)[:-1], axis=1)
    return Rows(
        keys[:count],
        values,
        frequencies[:count],
        versions[:count],
        keys[count:],
        frequencies[count:],
        versions[count:],
        {name.decode(): piece for name, piece in zip(names, pieces, strict=False)},
    )
