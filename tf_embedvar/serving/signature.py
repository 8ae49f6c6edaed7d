"""What an exported model takes and gives: in the model's own structure, and as named tensors."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import keras
import tensorflow as tf

from tf_embedvar import internals
from tf_embedvar.table.exporting import Export, exporting
from tf_embedvar.table.ids import Kind, Spec
from tf_embedvar.table.lookup import FlatFeature


def specs_of(model: Any, given: Sequence[Any] | None) -> tuple[list[Any], list[str]]:
    """Returns the specs of the model's arguments, and a name for each input among them."""
    if given is not None and not isinstance(given, list | tuple):
        raise TypeError(
            "export: `input_signature` must be a list, with the specs of each of the model's "
            f"arguments. Received: input_signature={given!r}"
        )
    if given is None:
        given = _declared(model) or _inferred(model)
    names = [_name_of(path, x) for path, x in _with_paths(list(given))]
    return tf.nest.map_structure(_as_spec, list(given)), names


def _with_paths(structure: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """In the order of `tf.nest`, which sorts every kind of dict."""
    if not tf.nest.is_nested(structure):
        return [((), structure)]
    items = sorted(structure.items()) if hasattr(structure, "items") else enumerate(structure)
    return [((key, *path), leaf) for key, value in items for path, leaf in _with_paths(value)]


def _name_of(path: tuple[Any, ...], described: Any) -> str:
    if any(isinstance(step, str) for step in path):
        return "_".join(map(str, path[1:]))
    return getattr(described, "name", None) or "_".join(map(str, ("input", *path)))


def _as_spec(described: Any) -> tf.TypeSpec:
    if isinstance(described, tf.TypeSpec):
        return described
    spec = Spec.of(described)
    is_keras_input = isinstance(described, keras.KerasTensor)
    return _type_spec([None, *spec.shape[1:]] if is_keras_input else spec.shape, spec.kind)


def _type_spec(shape: Any, kind: Kind) -> tf.TypeSpec:
    if kind.ragged:
        last_ragged = max((axis for axis, size in enumerate(shape) if size is None), default=1)
        return tf.RaggedTensorSpec(shape, kind.dtype, ragged_rank=max(last_ragged, 1))
    return (tf.SparseTensorSpec if kind.sparse else tf.TensorSpec)(shape, kind.dtype)


def _declared(model: Any) -> list[Any] | None:
    if isinstance(model, keras.Sequential) and model.built:
        return getattr(model, "inputs", None)
    return [model.input] if isinstance(model, keras.Function) else None


def _ask_for_signature(reason: str) -> NoReturn:
    raise ValueError(
        f"export: cannot tell what the model takes, since {reason}. Pass `input_signature`, such "
        "as `[{'user': tf.TensorSpec([None], tf.int64)}]`."
    ) from None


def _inferred(model: Any) -> list[Any]:
    """Keras remembers only a subclassed model's shapes. Its tables remember what ids they got."""
    if not isinstance(model, keras.Model) or not model.built:
        _ask_for_signature("it is not a Keras model that has been called")
    features: list[FlatFeature] = []

    def note(group: Sequence[FlatFeature]) -> list[tf.Tensor]:
        features.extend(group)
        bags = [tf.shape(x.keys)[: -1 if x.use.combiner else None] for x in group]
        widths = [[x.use.table.width] for x in group]
        return [tf.zeros(tf.concat(shape, 0)) for shape in zip(bags, widths, strict=True)]

    def serving_default(*inputs: Any) -> None:  # by that name, tables let float ids pass
        with internals.save_context(internals.own_save_options()), exporting(Export(look_up=note)):
            model(*inputs, training=False)

    try:
        floats = tf.nest.map_structure(
            lambda x: tf.TensorSpec(x.shape, x.dtype), internals.get_input_signature(model)
        )
        graph = tf.function(serving_default, autograph=False).get_concrete_function(*floats).graph
    except (TypeError, ValueError, AttributeError) as error:
        _ask_for_signature(f"it is subclassed, and does not run on floats ({error})")

    kinds: dict[str, set[Kind]] = collections.defaultdict(set)
    for feature in features:
        for source, kind in _sources(feature, graph):
            kinds[source.name].add(kind)
    for op in graph.get_operations():
        makes_ids = op.type == "AsString" or (op.type == "Cast" and op.outputs[0].dtype.is_integer)
        if makes_ids and not all(kinds[source.name] for source in _inputs_of(op.inputs[0])):
            _ask_for_signature("an input that no table reads may be an integer")
    specs = []
    for source, spec in zip(graph.inputs, tf.nest.flatten(floats), strict=False):
        if len(kinds[source.name]) > 1:
            _ask_for_signature("its tables have been given ids of several kinds")
        specs.append(_type_spec(spec.shape, *kinds[source.name]) if kinds[source.name] else spec)
    return tf.nest.pack_sequence_as(floats, specs)


def _sources(feature: FlatFeature, graph: Any) -> list[tuple[tf.Tensor, Kind]]:
    """Returns the inputs that a feature's ids are made of, each with a kind that it may have."""
    seen = {x for x in feature.use.table.seen_ids if x.rank == feature.ids.shape.rank}
    if not seen or not feature.ids.dtype.is_floating or feature.ids.graph is not graph:
        _ask_for_signature(f"the ids of layer '{feature.use.table.name}' are not plainly inputs")
    return [(x, kind._replace(rank=None)) for x in _inputs_of(feature.ids) for kind in seen]


def _inputs_of(floats: tf.Tensor) -> list[tf.Tensor]:
    found: dict[str, tf.Tensor] = {}
    pending = [floats]
    while pending:
        tensor = pending.pop()
        if tensor.dtype.is_floating and tensor.name not in found:
            found[tensor.name] = tensor
            pending += tensor.op.inputs
    return [x for x in found.values() if x.op.type == "Placeholder"]


def flat_specs(specs: list[Any], names: list[str]) -> dict[str, tf.TensorSpec]:
    """Returns the inputs of `serving_default`, which can only be dense tensors."""
    pairs = [
        (name + suffix, tf.TensorSpec(part.shape, part.dtype, name + suffix))
        for name, spec in zip(names, tf.nest.flatten(specs), strict=True)
        for suffix, part in _part_specs(spec).items()
    ]
    return _named(pairs, "inputs")


def on_flat_tensors(serve: Callable[..., Any], specs: list[Any], names: list[str]) -> Any:
    def named_tensors(tensors: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        inputs = [
            _joined(spec, [tensors[name + suffix] for suffix in _part_specs(spec)])
            for name, spec in zip(names, tf.nest.flatten(specs), strict=True)
        ]
        outputs = _with_paths(serve(*tf.nest.pack_sequence_as(specs, inputs)))
        pairs: list[tuple[str, tf.Tensor]] = []
        for number, (path, output) in enumerate(outputs):
            is_named = path and isinstance(path[0], str)
            name = "_".join(map(str, path)) if is_named else f"output_{number}"
            suffixes = _part_specs(tf.type_spec_from_value(output))
            pairs += zip((name + suffix for suffix in suffixes), _parts(output), strict=True)
        return _named(pairs, "outputs")

    return tf.function(named_tensors, autograph=False).get_concrete_function(
        flat_specs(specs, names)
    )


def _named(pairs: list[tuple[str, Any]], what: str) -> dict[str, Any]:
    for name, count in collections.Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"export: two {what} would be called '{name}'. Rename one of them.")
    return dict(pairs)


def _part_specs(spec: tf.TypeSpec) -> dict[str, tf.TensorSpec]:
    if isinstance(spec, tf.RaggedTensorSpec):
        values = tf.TensorSpec([None, *spec.shape[spec.ragged_rank + 1 :]], spec.dtype)
        levels = ["", *(f"_{level}" for level in range(1, spec.ragged_rank))]
        lengths = tf.TensorSpec([None], spec.row_splits_dtype)
        return {"_values": values} | {f"_row_lengths{level}": lengths for level in levels}
    if isinstance(spec, tf.SparseTensorSpec):
        return {
            "_indices": tf.TensorSpec([None, spec.shape.rank], tf.int64),
            "_values": tf.TensorSpec([None], spec.dtype),
            "_dense_shape": tf.TensorSpec([spec.shape.rank], tf.int64),
        }
    return {"": spec}


def _parts(tensor: Any) -> list[tf.Tensor]:
    if isinstance(tensor, tf.RaggedTensor):
        return [tensor.flat_values, *tensor.nested_row_lengths()]
    if isinstance(tensor, tf.SparseTensor):
        return [tensor.indices, tensor.values, tensor.dense_shape]
    return [tensor]


def _joined(spec: tf.TypeSpec, parts: list[tf.Tensor]) -> Any:
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensor.from_nested_row_lengths(parts[0], parts[1:])
    if isinstance(spec, tf.SparseTensorSpec):
        sparse = tf.sparse.reorder(tf.SparseTensor(*parts))
        sparse.set_shape(spec.shape)
        return sparse
    return parts[0]
