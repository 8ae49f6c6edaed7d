"""Calls a function of an export, on any version of its state, with little work in Python."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_embedvar import internals


def _has_tensors(structure: Any) -> bool:
    return any(isinstance(x, tf.TypeSpec) for x in tf.nest.flatten(structure))


class Endpoint:
    """For a small batch, `tf.function` takes far longer over its arguments than the model does."""

    def __init__(self, name: str, function: Any) -> None:
        self._name, self._function = name, function
        self._call = internals.flat_caller(function)
        self.captures = list(function.captured_inputs)
        arguments, keywords = function.structured_input_signature
        # Arguments such as `training=None` were fixed when it was traced.
        last = max((i for i, x in enumerate(arguments) if _has_tensors(x)), default=-1)
        keywords = {name: x for name, x in keywords.items() if _has_tensors(x)}
        self._structure = (list(arguments[: last + 1]), keywords)
        self._specs = tf.nest.flatten(self._structure)
        self._dtypes = [np.dtype(spec.dtype.as_numpy_dtype) for spec in self._specs]
        self._is_dense = all(isinstance(spec, tf.TensorSpec) for spec in self._specs)
        self._outputs = function.structured_outputs
        self._check_shapes = functools.lru_cache(1024)(self._check_shapes_slowly)

    def __call__(self, captures: list[tf.Tensor], args: Sequence[Any], kwargs: Any) -> Any:
        flat = self._call(self._flatten((list(args), kwargs)) + captures)
        outputs = self._outputs
        if type(outputs) is list and len(outputs) == len(flat) and self._are_tensors:
            return flat
        return tf.nest.pack_sequence_as(outputs, flat, expand_composites=True)

    @functools.cached_property
    def _are_tensors(self) -> bool:
        return all(isinstance(x, tf.TensorSpec | tf.Tensor) for x in self._outputs)

    def _flatten(self, inputs: Any) -> list[tf.Tensor]:
        values: list[Any] = []
        self._collect(self._structure, inputs, values)
        for i, (value, spec) in enumerate(zip(values, self._specs, strict=True)):
            if type(value) is np.ndarray and value.dtype == self._dtypes[i]:
                values[i] = internals.eager_tensor(value)
            elif type(value) is not internals.EagerTensor:
                values[i] = self._converted(value, spec)
        if self._is_dense:
            self._check_shapes(tuple(map(internals.shape_of, values)))
            return values
        for value, spec in zip(values, self._specs, strict=True):
            self._require(spec.is_compatible_with(value), spec, tf.type_spec_from_value(value))
        return tf.nest.flatten(values, expand_composites=True)

    def _collect(self, structure: Any, given: Any, values: list[Any]) -> None:
        """Flattens only as deep as the signature goes, since a list may stand for a tensor."""
        if isinstance(structure, dict):
            fits = isinstance(given, dict) and given.keys() == structure.keys()
            pairs: Any = ((structure[key], given[key]) for key in sorted(structure))
        else:
            fits = isinstance(given, list | tuple) and len(given) == len(structure)
            pairs = zip(structure, given, strict=True) if fits else ()
        if not fits:
            self._require(False, structure, list(given) if isinstance(given, dict) else type(given))
        for part, value in pairs:
            if isinstance(part, (dict, list, tuple)):
                self._collect(part, value, values)
            else:
                values.append(value)

    def _converted(self, value: Any, spec: tf.TypeSpec) -> Any:
        if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
            self._require(not isinstance(spec, tf.TensorSpec), spec, type(value))
            return value
        if hasattr(value, "__array__") and not tf.is_tensor(value):
            value = np.asarray(value)
        tensor = tf.convert_to_tensor(value, spec.dtype)
        if spec.dtype.is_integer and isinstance(value, np.ndarray):  # which is cast without a word
            is_exact = value.dtype.kind in "iu" and np.array_equal(
                tensor.numpy().astype(value.dtype), value
            )
            self._require(is_exact, spec, f"an array of {value.dtype}")
        return tensor

    def _check_shapes_slowly(self, shapes: tuple[tuple[int, ...], ...]) -> None:
        for shape, spec in zip(shapes, self._specs, strict=True):
            self._require(spec.shape.is_compatible_with(shape), spec, f"shape {shape}")

    def _require(self, fits: bool, expected: Any, received: Any) -> None:
        if not fits:
            raise ValueError(f"`{self._name}` takes {expected} there. Received: {received}")
