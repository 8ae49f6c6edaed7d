import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same_rows, equal, ones_layer, train

import tf_embedvar as ev

pytestmark = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


def test_inserted_values_round_as_tensorflow_casts(dtype):
    every = tf.cast(tf.bitcast(np.arange(2**16, dtype="uint16"), dtype), tf.float32).numpy()
    rng = np.random.default_rng(0)
    between = (rng.normal(size=2**16) * 2.0 ** rng.integers(-14, 14, 2**16)).astype("float32")
    ties = 1 + np.arange(2**12, dtype="float32") / 2**11
    values = np.concatenate([every, between, ties]).reshape(-1, 16)
    table = ev.EmbeddingVariable(16, row_dtype=dtype).table
    table.insert(range(len(values)), values)
    equal(table.snapshot().values, tf.cast(tf.cast(values, dtype), tf.float32))
    assert table.stats()["dram_bytes"] == 2 * values.size


def test_small_updates_add_up_and_a_run_can_be_repeated(dtype):
    layers = [ones_layer(51, row_dtype=dtype) for _ in range(2)]
    for layer, ids in zip(layers, [np.arange(200), np.arange(200)[::-1]], strict=True):
        optimizer = ev.optimizers.SGD(1e-4)  # under half the gap between two float16s
        for _ in range(100):
            train(layer, optimizer, ids, gradient=1.0)
    assert layers[0].table.snapshot().values.mean() == pytest.approx(0.99, abs=3e-4)
    assert_same_rows(layers[0].table, layers[1].table)


def test_a_key_reads_the_same_before_and_after_it_has_a_row(dtype):
    layer = ev.EmbeddingVariable(7, row_dtype=dtype)
    before = train(layer, ev.optimizers.SGD(0.0), range(99))
    assert layer.table.size() == 99
    equal(layer(range(99)), before)


def test_training_stays_close_to_float32_and_never_overflows(dtype):
    half, full = (ev.EmbeddingVariable(8, seed=1, row_dtype=name) for name in (dtype, "float32"))
    for layer in (half, full):
        train(layer, ev.optimizers.Adam(0.1), [1, 2, 2])
    ours, theirs = half.table.snapshot(), full.table.snapshot()
    np.testing.assert_allclose(ours.values, theirs.values, atol=2e-3)
    np.testing.assert_equal(ours.slots, theirs.slots)
    train(half, ev.optimizers.SGD(1.0), [1], gradient=3.4e38)
    assert np.isfinite(half([1])).all()
    if dtype == "float16":
        with pytest.raises(tf.errors.InvalidArgumentError, match="65504"):
            half.table.insert([3], [[1e5] * 8])
