"""Every private name imported from TensorFlow or Keras. tests/test_internals.py pins them."""

import tensorflow as tf
from keras.src.backend.common import in_symbolic_scope
from tensorflow.python.saved_model.registration import register_checkpoint_saver

Trackable = tf.__internal__.tracking.Trackable

# For entry points. Our Python has no tensor conditions, and converting it only slows tracing.
no_autograph = tf.autograph.experimental.do_not_convert

__all__ = ["Trackable", "in_symbolic_scope", "no_autograph", "register_checkpoint_saver"]
