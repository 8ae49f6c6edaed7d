"""Tables as plain variables, read by stock TensorFlow ops."""

import functools
import mmap
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_embedvar.scopes import unscoped
from tf_embedvar.table import stream
from tf_embedvar.table.description import describe
from tf_embedvar.table.library import ops
from tf_embedvar.table.options import ROW_TYPES
from tf_embedvar.table.table import Table

VARIABLE_NAME = "tf_embedvar_frozen"
_RUNS = 8  # custom_ops/core/initial_rows.h has the rule that _InitialRows repeats


def _variable(array: np.ndarray) -> tf.Variable:
    """Takes over an array from `_allocate` without a copy."""
    is_aligned = array.size and array.ctypes.data % mmap.PAGESIZE == 0
    value = tf.experimental.dlpack.from_dlpack(array.__dlpack__()) if is_aligned else array
    return tf.Variable(value, trainable=False, name=VARIABLE_NAME)


def _allocate(shape: tuple[int, ...], dtype: type | str) -> np.ndarray:
    count = int(np.prod(shape))
    pages = mmap.mmap(-1, max(count * np.dtype(dtype).itemsize, 1), flags=mmap.MAP_PRIVATE)
    return np.frombuffer(pages, dtype, count).reshape(shape)


def _sorted_keys(table: Table) -> np.ndarray:
    frames = stream.read(table.shards, values_in=0)
    pieces = [rows.keys for rows in stream.rows_in(frames)]
    keys = np.concatenate(pieces, out=_allocate((sum(map(len, pieces)),), np.int64))
    keys.sort()
    return keys


class FrozenTable:
    """A table's keys in order, and their rows."""

    def __init__(self, table: Table, quantize: str | None) -> None:
        # Converters know bfloat16 less well than the others.
        dtype = quantize or ("float16" if table.options.row_dtype == "float16" else "float32")
        self.width = table.width
        keys = _sorted_keys(table)
        rows = _allocate((len(keys), self.width), dtype)
        scales = _allocate((len(keys) * (dtype == "int8"), 1), np.float32)
        step = stream.FRAME_BYTES // (4 * self.width) + 1
        with stream.naming(table.name):
            for start in range(0, len(keys), step):
                piece = slice(start, start + step)
                values = table.lookup(keys[piece])
                packed = ops.embed_var_pack_rows(values, ROW_TYPES.index(dtype)).numpy()
                rows[piece].view(np.uint8)[:] = packed[:, : rows.strides[0]]
                if dtype == "int8":
                    scales[piece].view(np.uint8)[:] = packed[:, self.width :]
        self.size = len(keys)
        self.keys, self.rows, self.scales = map(_variable, (keys, rows, scales))

        _, origin, options = describe(table.shards.handles[0])
        self.seed, self.by_remainder = origin.seed, origin.by_remainder
        self.sample = origin.sample.numpy()
        if dtype == "float16":
            self.sample = self.sample.astype(np.float16).astype(np.float32)
        if options.admission:
            self.sample = np.full((1, self.width), options.admission.default_value, np.float32)
            self.by_remainder = True

    def nearest(self, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns a stored key for each key, equal to it if it has a row, and that key's row."""
        if self.size == 0:
            return tf.bitwise.invert(keys), tf.zeros([tf.size(keys), self.width])
        # Not ResourceGather, after which each read of a variable copies all of it.
        stored = self.keys.read_value()
        below = tf.raw_ops.LowerBound(
            sorted_inputs=stored[None], values=keys[None], out_type=tf.int64
        )
        places = tf.minimum(below[0], self.size - 1)
        rows = tf.cast(tf.gather(self.rows.read_value(), places), tf.float32)
        if self.rows.dtype == tf.int8:
            rows *= tf.gather(self.scales.read_value(), places)
        return tf.gather(stored, places), rows


def _mix(x: tf.Tensor) -> tf.Tensor:
    """`Mix` of custom_ops/core/hash.h, on uint64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, None)):
        x = tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, np.uint64(shift)))
        x = x * np.uint64(factor) if factor else x
    return x


class _InitialRows:
    """What keys without a row read, for several tables of one width."""

    def __init__(self, tables: Sequence[FrozenTable]) -> None:
        width = tables[0].width
        self._seeds = np.array([table.seed for table in tables], np.int64).view(np.uint64)
        self._by_remainder = np.array([table.by_remainder for table in tables])
        self._sizes = np.array([len(table.sample) for table in tables], np.int64)
        self._starts = np.cumsum(self._sizes) - self._sizes
        # Each run of columns is padded to one length, and becomes a row of its own.
        runs, self._length = np.arange(width) * _RUNS // width, -(-width // _RUNS)
        self._columns = runs * self._length + np.arange(width) - np.searchsorted(runs, runs)
        padded = np.zeros((self._sizes.sum(), _RUNS * self._length), np.float32)
        padded[:, self._columns] = np.concatenate([table.sample for table in tables])
        self.samples = _variable(padded.reshape(-1, self._length))

    def __call__(self, keys: tf.Tensor, tables: tf.Tensor) -> tf.Tensor:
        hashes = _mix(_mix(tf.cast(keys, tf.uint64)) + tf.gather(self._seeds, tables))
        shifted = tf.bitwise.right_shift(hashes[:, None], np.arange(0, 64, 8, dtype=np.uint64))
        picks = tf.cast(tf.bitwise.bitwise_and(shifted, np.uint64(255)), tf.int64)
        if self._by_remainder.any():
            remainders = (keys % tf.gather(self._sizes, tables))[:, None]
            picks = tf.where(tf.gather(self._by_remainder, tables)[:, None], remainders, picks)
        pieces = (picks + tf.gather(self._starts, tables)[:, None]) * _RUNS + np.arange(_RUNS)
        padded = tf.reshape(
            tf.gather(self.samples.read_value(), pieces), [-1, _RUNS * self._length]
        )
        return tf.gather(padded, self._columns, axis=1) if len(self._columns) % _RUNS else padded


class FrozenTables:
    """Freezes each table when it is first read."""

    def __init__(self, quantize: str | None) -> None:
        self._quantize = quantize
        self._tables: dict[Table, FrozenTable] = {}
        self._initial_rows: dict[tuple[Table, ...], _InitialRows] = {}

    def rows(self, tables: tuple[Table, ...], keys: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Reads a vector of keys from each of some tables of one width."""
        if tables not in self._initial_rows:
            self._initial_rows[tables] = unscoped(
                lambda: _InitialRows([*map(self._frozen, tables)])
            )
        found = [self._tables[table].nearest(x) for table, x in zip(tables, keys, strict=True)]
        join = functools.partial(tf.concat, axis=0)
        stored, rows = (join(list(column)) for column in zip(*found, strict=True))
        all_keys, counts = join(list(keys)), join(tf.shape_n(list(keys), tf.int64))

        missing = tf.where(stored != all_keys)
        owners = tf.searchsorted(tf.cumsum(counts), missing[:, 0], side="right")
        initial = self._initial_rows[tables](tf.gather(all_keys, missing[:, 0]), owners)
        return tf.split(tf.tensor_scatter_nd_update(rows, missing, initial), counts, num=len(keys))

    def release(self) -> None:
        """Frees the copies, whose handles live on in any trace that the model has cached."""
        variables = [x for one in self._tables.values() for x in (one.keys, one.rows, one.scales)]
        for variable in variables + [one.samples for one in self._initial_rows.values()]:
            tf.raw_ops.AssignVariableOp(
                resource=variable.handle, value=tf.zeros([0], variable.dtype)
            )

    def _frozen(self, table: Table) -> FrozenTable:
        if table not in self._tables:
            self._tables[table] = FrozenTable(table, self._quantize)
        return self._tables[table]
