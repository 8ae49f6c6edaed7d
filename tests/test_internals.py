"""Pins what we rely on in the private names of TensorFlow and Keras."""

import keras
import tensorflow as tf

from tf_embedvar import internals


def test_keras_is_in_a_symbolic_scope_only_while_it_infers_shapes():
    seen = []

    class Probe(keras.layers.Layer):
        def call(self, x):
            seen.append(internals.in_symbolic_scope())
            return x

    probe = Probe()
    probe(keras.Input((1,)))
    assert set(seen) == {True}
    tf.function(probe)(tf.ones([1, 1]))
    assert seen[-1] is False


def test_a_registered_saver_is_told_the_path_and_the_keys_of_its_objects(tmp_path):
    calls = []

    class Marked(internals.Trackable):
        pass

    def save(trackables, file_prefix):
        calls.append((list(trackables), file_prefix.numpy().decode()))
        return []

    def restore(trackables, merged_prefix):
        save(trackables, merged_prefix)

    internals.register_checkpoint_saver(
        "tests", "Marked", lambda x: isinstance(x, Marked), save, restore
    )
    checkpoint = tf.train.Checkpoint(marked=Marked())
    checkpoint.read(checkpoint.write(str(tmp_path / "ckpt")))
    (saved_keys, temporary), (restored_keys, final) = calls
    assert saved_keys == restored_keys == ["marked"]
    assert temporary.startswith(final) and final == str(tmp_path / "ckpt")
