"""Every private name imported from TensorFlow or Keras. tests/test_internals.py pins them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from keras.src.backend.common import in_symbolic_scope
from keras.src.export.export_utils import get_input_signature
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph
from tensorflow.python.eager import context, execute
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.saved_model.registration import register_checkpoint_saver
from tensorflow.python.saved_model.save_context import in_save_context, save_context

__all__ = [
    "EagerTensor",
    "TrackableObjectGraph",
    "get_input_signature",
    "in_save_context",
    "in_symbolic_scope",
    "register_checkpoint_saver",
    "save_context",
]

Trackable = tf.__internal__.tracking.Trackable

# For entry points. Our Python has no tensor conditions, and converting it only slows tracing.
no_autograph = tf.autograph.experimental.do_not_convert


class _OwnPolicy:
    """The default variable policy, but equal to no other."""

    def __getattr__(self, name: str) -> Any:
        return getattr(tf.saved_model.experimental.VariablePolicy.NONE, name)


def own_save_options() -> tf.saved_model.SaveOptions:
    """In a `save_context` of these, a `tf.function` shares no trace with any other caller.

    The variable policy is part of the key of a cached trace.
    """
    options = tf.saved_model.SaveOptions()
    options.experimental_variable_policy = _OwnPolicy()
    return options


def owner_of(handle: tf.Tensor) -> Any:
    """Returns the variable or the `TrackableResource` that has this handle, or None."""
    return getattr(handle, "_parent_trackable", lambda: None)()


def flat_caller(function: Any) -> Callable[[list[tf.Tensor]], Sequence[tf.Tensor]]:
    """Calls a concrete function on its flat inputs and then its captures, with no checks."""
    name, outputs = function.name, len(function.outputs)

    def call(tensors: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        eager = context.context()
        options = eager.function_call_options
        attributes = (
            *("executor_type", options.executor_type or ""),
            *("config_proto", options.config_proto_serialized),
        )
        return execute.quick_execute(name, outputs, tensors, attributes, eager)

    return call


def eager_tensor(array: np.ndarray) -> tf.Tensor:
    """Like `tf.constant`, at a fifth of the cost."""
    return EagerTensor(array, "")


shape_of: Callable[[tf.Tensor], tuple[int, ...]] = EagerTensor._shape_tuple
