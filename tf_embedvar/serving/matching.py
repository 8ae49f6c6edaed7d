"""Finds an export's weights and tables in a training checkpoint, whose object paths differ."""

import collections
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_embedvar.checkpoint.sources import in_checkpoint
from tf_embedvar.internals import TrackableObjectGraph

VARIABLE = "VARIABLE_VALUE"


class Entry(NamedTuple):
    """A weight or a table in a checkpoint."""

    key: str
    name: str
    form: Any  # a weight's dtype and shape, or a table's width


class Contents:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        reader = tf.train.load_checkpoint(prefix)
        self.graph = TrackableObjectGraph.FromString(
            reader.get_tensor("_CHECKPOINTABLE_OBJECT_GRAPH")
        )
        shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
        self.weights = [
            Entry(key, saved.full_name, (dtypes[key], tuple(shapes[key])))
            for node in self.graph.nodes
            for saved in node.attributes
            if saved.name == VARIABLE and (key := saved.checkpoint_key) in shapes
        ]
        self.tables = [
            Entry(source.key, source.header.table_name, source.header.rows.values.shape[1])
            for source in in_checkpoint(prefix)
        ]


class Mismatch(ValueError):
    """The checkpoint is of another model."""


def find(
    wanted: Sequence[Entry], exported: Sequence[Entry], saved: Sequence[Entry], prefix: str
) -> list[str]:
    """Returns the keys among `saved` of some of the `exported`.

    They go by name. Keras numbers unnamed layers by the process, so if any name is missing they all
    go by their order among those whose names differ only in such numbers.
    """
    by_name = _grouped(saved, lambda entry: (entry.name, entry.form))
    own = _grouped(exported, lambda entry: (entry.name, entry.form))
    for entry in wanted:
        if max(len(x.get((entry.name, entry.form), ())) for x in (own, by_name)) > 1:
            raise Mismatch(f"'{prefix}' or the export has '{entry.name}' twice. Give it one name.")
    if all((entry.name, entry.form) in by_name for entry in wanted):
        return [by_name[entry.name, entry.form][0].key for entry in wanted]

    ours, theirs = _grouped(exported, _stem), _grouped(saved, _stem)
    for entry in wanted:
        if len(ours[_stem(entry)]) != len(theirs.get(_stem(entry), ())):
            raise Mismatch(
                f"'{prefix}' has nothing that is plainly the export's '{entry.name}'. Checkpoint "
                "the model that was exported, and keep its layers in attributes or tuples."
            )
    return [theirs[_stem(x)][ours[_stem(x)].index(x)].key for x in wanted]


def _stem(entry: Entry) -> tuple[str, Any]:
    """Leaves out the model's own name too, which loading a Keras file drops."""
    return re.sub(r"_\d+(?=/|$)", "", "/".join(entry.name.split("/")[-2:])), entry.form


def _order(entry: Entry) -> list[Any]:
    parts = [re.fullmatch(r"(.*?)(?:_(\d+))?", part, re.DOTALL) for part in entry.name.split("/")]
    return [(match[1], int(match[2] or 0)) for match in parts if match]


def _grouped(entries: Sequence[Entry], key_of: Any) -> dict[Any, list[Entry]]:
    groups = collections.defaultdict(list)
    for entry in sorted(entries, key=_order):
        groups[key_of(entry)].append(entry)
    return dict(groups)
