"""Matches a group's inputs and outputs to its features, with no Keras base class."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_embedvar.table.ids import Spec
from tf_embedvar.table.lookup import Use, column_spec, concat_spec, lookup


@dataclasses.dataclass(frozen=True)
class Grouping:
    owner: str
    uses: Sequence[Use]
    names: Sequence[str] | None = None  # the sorted keys, if the features are a dict
    concat: bool = False

    def lookup(self, ids: Any, weights: Any) -> Any:
        if not self.is_stacked(ids):
            outputs = lookup(
                self.uses, self.flatten(ids), self.flatten(weights, "weights"), concat=self.concat
            )
            return outputs[0] if self.concat else self.pack(outputs)

        spec = self.output_spec(ids, weights)
        one_tensor = isinstance(spec, Spec)
        if len(ids.shape) == 2 or (len(ids.shape) == 3 and all(use.combiner for use in self.uses)):
            outputs = lookup(self.uses, [ids], [weights], stacked=True, concat=one_tensor)
            if one_tensor and not self.concat:
                return tf.reshape(outputs[0], [-1, *spec.shape[1:]])
        else:
            columns = [
                None if x is None else tf.unstack(x, len(self.uses), 1) for x in (ids, weights)
            ]
            outputs = lookup(self.uses, *columns, concat=self.concat)  # type: ignore[arg-type]
            if one_tensor and not self.concat:
                return tf.stack(outputs, axis=1)
        return outputs[0] if self.concat else outputs

    def output_spec(self, ids: Any, weights: Any = None) -> Any:
        """Checks the inputs, and returns `Spec`s in the structure of the outputs."""
        stacked = self.is_stacked(ids)
        all_ids, all_weights = (
            [column_spec(self._stacked_spec(x, name))] * len(self.uses)
            if stacked
            else [None if one is None else Spec.of(one) for one in self.flatten(x, name)]
            for x, name in ((ids, "ids"), (weights, "weights"))
        )
        specs = [
            use.output_spec(one_ids, one_weights)  # type: ignore[arg-type]
            for use, one_ids, one_weights in zip(self.uses, all_ids, all_weights, strict=True)
        ]
        if self.concat:
            return concat_spec(self.uses, specs)
        if stacked and self._stacks_outputs():
            batch, *rest = specs[0].shape
            return Spec(tf.TensorShape([batch, len(specs), *rest]), tf.float32)
        return self.pack(specs)

    def masks(self, ids: Any, is_kept: Callable[[Any, Any], Any]) -> Any:
        """Returns masks in the structure of the outputs, given `is_kept(ids, mask_value)`.

        For stacked outputs, `mask_value` is a list with one entry for each feature.
        """
        values = [None if use.combiner else use.mask_value for use in self.uses]
        if self.concat or all(value is None for value in values):
            return None
        if self.is_stacked(ids) and self._stacks_outputs():
            return is_kept(ids, values)
        pairs = zip(self.columns(ids), values, strict=True)
        return self.pack([None if value is None else is_kept(x, value) for x, value in pairs])

    def columns(self, ids: Any) -> list[Any]:
        """Returns each feature's ids."""
        if self.is_stacked(ids):
            return [ids[:, f] for f in range(len(self.uses))]
        return self.flatten(ids)

    def is_stacked(self, ids: Any) -> bool:
        return self.names is None and not isinstance(ids, list | tuple | dict)

    def flatten(self, inputs: Any, argument: str = "ids") -> list[Any]:
        """Returns one entry for each feature. Only weights may be left out."""
        optional = argument == "weights"
        if optional and inputs is None:
            return [None] * len(self.uses)
        if self.names is None:
            expected = f"a list of {len(self.uses)} tensors"
            fits = isinstance(inputs, list | tuple) and len(inputs) == len(self.uses)
            flat = list(inputs) if fits else []
        else:
            expected = f"a dict with the keys {list(self.names)}"
            fits = isinstance(inputs, dict) and set(inputs) <= set(self.names)
            flat = [inputs.get(name) for name in self.names] if fits else []
        if not fits or not (optional or all(one is not None for one in flat)):
            received = type(inputs).__name__
            if isinstance(inputs, list | tuple | dict):
                received += f" of {list(inputs) if isinstance(inputs, dict) else len(inputs)}"
            raise ValueError(
                f"{self.owner}: `{argument}` must be {expected}, like its features. "
                f"Received: {received}"
            )
        return flat

    def pack(self, outputs: list[Any]) -> Any:
        return outputs if self.names is None else dict(zip(self.names, outputs, strict=True))

    def _stacks_outputs(self) -> bool:
        return len({(use.table.width, use.combiner is None) for use in self.uses}) == 1

    def _stacked_spec(self, tensor: Any, argument: str) -> Spec | None:
        if tensor is None:
            return None
        spec = Spec.of(tensor) if hasattr(tensor, "dtype") else None
        count = len(self.uses)
        if (
            spec is None
            or spec.ragged
            or spec.sparse
            or (spec.shape.rank or 0) < 2
            or spec.shape[1] not in (None, count)
        ):
            raise ValueError(
                f"{self.owner}: `{argument}` must be a list of {count} tensors, or one dense "
                f"tensor of shape [batch, {count}] or [batch, {count}, bag], with `ids` and "
                f"`weights` in the same form. Received: {spec or type(tensor).__name__}"
            )
        return spec
