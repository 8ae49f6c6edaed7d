"""Finds an export's weights and tables in a training checkpoint, whose object paths differ."""

import collections
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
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
        self.read = reader.get_tensor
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

    They go by name. But Keras numbers unnamed layers by the process, so those go by their order
    among their kind, and only where that leaves no doubt.
    """
    kinds = _layer_kinds(keras.layers.Layer)
    ours, theirs = (_grouped(entries, kinds) for entries in (exported, saved))
    keys: dict[Entry, str] = {}
    for stem, own in ours.items():
        pairs = _paired(own, theirs.get(stem, []))
        keys |= {mine.entry: other.entry.key for mine, other in pairs}
    for entry in wanted:
        if entry not in keys:
            raise Mismatch(
                f"'{prefix}' has nothing that is plainly the export's '{entry.name}'. Checkpoint "
                "the model that was exported, and give its layers names that differ. Only an "
                "`IncrementalManager` saves all that a model keeps in lists and dicts."
            )
    return [keys[entry] for entry in wanted]


class _Named(NamedTuple):
    parts: list[str]  # of the name, without the numbers that Keras made up
    numbers: list[int | None]  # those numbers, and None for a part that the user chose
    entry: Entry


def _layer_kinds(layer_class: type) -> set[str]:
    return {layer_class.__name__.lower()}.union(*map(_layer_kinds, layer_class.__subclasses__()))


def _parsed(entry: Entry, kinds: set[str]) -> _Named:
    named = _Named([], [], entry)
    for part in entry.name.split("/"):
        kind = re.sub(r"_\d+$", "", part)
        is_automatic = re.sub("^forward_|^backward_|_", "", kind) in kinds
        named.parts.append(kind if is_automatic else part)
        named.numbers.append(int(part[len(kind) + 1 :] or 0) if is_automatic else None)
    return named


def _grouped(entries: Sequence[Entry], kinds: set[str]) -> dict[Any, list[_Named]]:
    """By the layer's name and the weight's. Loading a Keras file may drop the model's own."""
    groups = collections.defaultdict(list)
    for named in (_parsed(entry, kinds) for entry in entries):
        groups[(*named.parts[-2:], named.entry.form)].append(named)
    return {
        stem: sorted(group, key=lambda x: (x.parts, [number or 0 for number in x.numbers]))
        for stem, group in groups.items()
    }


def _paired(own: list[_Named], saved: list[_Named]) -> list[tuple[_Named, _Named]]:
    if any(len({x.entry.name for x in group}) < len(group) for group in (own, saved)):
        return []
    if len(own) != len(saved):  # The export is a part of the model: only chosen names are sure.
        by_name = {x.entry.name: x for x in saved}
        chosen = (x for x in own if all(number is None for number in x.numbers[-2:]))
        return [(x, by_name[x.entry.name]) for x in chosen if x.entry.name in by_name]
    pairs, shifts = list(zip(own, saved, strict=True)), set()
    for mine, other in pairs:
        depth = min(len(mine.parts), len(other.parts))
        if len(own) > 1 and mine.parts[-depth:] != other.parts[-depth:]:
            return []
        numbers = zip(mine.numbers[-2:], other.numbers[-2:], strict=True)
        shifts.add(tuple((a or 0) - (b or 0) for a, b in numbers))
    return pairs if len(shifts) == 1 else []
