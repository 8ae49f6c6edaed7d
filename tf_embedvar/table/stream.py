"""The row stream: a whole table as a sequence of self-checking frames of bounded size."""

import contextlib
import zipfile
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_embedvar.arguments import INT64_MAX
from tf_embedvar.table.library import ops
from tf_embedvar.table.rows import Rows

FRAME_BYTES = 4 << 20
ORIGIN, ROWS, DELTA = 1, 2, 3  # the kinds of frame
_START = (0, 0, 0, 0)


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Puts a file's name on the errors of reading it."""
    try:
        yield
    except tf.errors.OpError as error:
        if path in error.message:
            raise
        raise type(error)(None, None, f"'{path}': {error.message}") from None
    except FileNotFoundError:
        raise
    except (OSError, KeyError, RuntimeError, zipfile.BadZipFile) as error:  # h5py raises all three
        raise tf.errors.DataLossError(None, None, f"'{path}' cannot be read: {error}") from None


def read(handle: tf.Tensor, max_bytes: int = FRAME_BYTES) -> Iterator[bytes]:
    """Yields a table's frames. The table may be trained meanwhile."""
    cursor = _START
    while not cursor[-1]:
        frames, next_cursor = ops.embed_var_read_frames(
            handle, cursor, max_frames=1, max_bytes=max_bytes, values_only=False
        )
        cursor = next_cursor.numpy()
        yield from frames.numpy()


def restore(handle: tf.Tensor, frames: Iterable[bytes], resize: bool = False) -> None:
    """Replaces a table's contents. If it fails after the first frame, the table refuses use."""
    first = True
    for frame in frames:
        ops.embed_var_restore_frames(handle, frame, first=first, last=False, resize=resize)
        first = False
    ops.embed_var_restore_frames(handle, [], first=first, last=True)


def read_all(handle: tf.Tensor, values_only: bool = False) -> tf.Tensor:
    """Returns all of a table's frames in one tensor. Unlike `read`, it works in a graph."""
    return ops.embed_var_read_frames(
        handle, _START, max_frames=INT64_MAX, max_bytes=FRAME_BYTES, values_only=values_only
    ).frames


def restore_all(handle: tf.Tensor, frames: tf.Tensor) -> tf.Operation:
    return ops.embed_var_restore_frames(handle, frames, first=True, last=True)


def copy(source: tf.Tensor, target: tf.Tensor) -> None:
    """Makes one table equal to another, a frame at a time."""
    ops.embed_var_copy(source, target)


class Frame(NamedTuple):
    kind: int
    stream_id: int
    first_hash: int
    last_hash: int
    table_name: str
    rows: Rows


def rows_in(frames: Iterable[bytes]) -> Iterator[Rows]:
    """Yields the rows of each frame of a whole stream, and checks that none is missing."""
    decoded, next_hash = map(decode, frames), 0
    origin = next(decoded)
    for frame in decoded:
        if (frame.kind, frame.stream_id, frame.first_hash) != (ROWS, origin.stream_id, next_hash):
            break
        yield frame.rows
        next_hash = frame.last_hash + 1
    else:
        if origin.kind == ORIGIN and next_hash == 2**64:
            return
    raise tf.errors.DataLossError(None, None, "a frame is missing, repeated or from another save.")


def decode(frame: bytes) -> Frame:
    keys, frequencies, versions, values, slots, names, widths, table_name, position = (
        tensor.numpy() for tensor in ops.embed_var_decode_frame(frame)
    )
    count = len(values)
    pieces = np.split(slots, np.cumsum(widths)[:-1], axis=1)
    rows = Rows(
        keys[:count],
        values,
        frequencies[:count],
        versions[:count],
        keys[count:],
        frequencies[count:],
        versions[count:],
        {name.decode(): piece for name, piece in zip(names, pieces, strict=False)},
    )
    kind, stream_id, first_hash, last_hash = position.tolist()
    return Frame(kind, stream_id, first_hash, last_hash, table_name.decode(), rows)
