"""Asks a native table how it reads keys that have no row."""

from typing import NamedTuple

import tensorflow as tf

from tf_embedvar.table.admission import CounterFilter
from tf_embedvar.table.library import ops
from tf_embedvar.table.options import ROW_TYPES, Options
from tf_embedvar.table.origin import Origin


class Description(NamedTuple):
    name: str
    origin: Origin
    options: Options  # of a table that gives the same answers


def describe(handle: tf.Tensor) -> Description:
    told = ops.embed_var_describe(handle)
    admission = CounterFilter(1, float(told.default_value)) if told.filtered else None
    return Description(
        told.table_name.numpy().decode(),
        Origin(told.sample, int(told.seed), bool(told.by_remainder)),
        Options(admission, row_dtype=ROW_TYPES[int(told.row_type)], lookups_only=True),
    )
