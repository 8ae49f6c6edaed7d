"""The eviction rules. The worked figures are DeepRec's."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import close, equal, ones_layer, run_python, train

import tf_embedvar as ev


@pytest.mark.parametrize("optimizer", ["Adagrad", "Ftrl", "AdagradDecay"])
def test_a_key_goes_once_it_is_older_than_its_lifetime(optimizer, tmp_path):
    layer, optimizer = ones_layer(eviction=ev.StepsToLive(2)), getattr(ev.optimizers, optimizer)()
    for ids in ([1, 2, 3], [2, 3]):
        train(layer, optimizer, ids)
    assert layer.table.evict() == 0
    for _ in range(2):
        train(layer, optimizer, [2, 3])
    tf.train.Checkpoint(layer).write(str(tmp_path / "ckpt"))
    assert layer.table.size() == 3
    assert layer.table.evict() == layer.table.stats()["evicted_keys"] == 1
    rows = layer.table.snapshot()
    equal([rows.keys, rows.versions], [[2, 3], [3, 3]])


def test_an_inserted_key_ages_from_the_first_sweep_and_a_restore_keeps_the_clock():
    layer, twin = (ones_layer(eviction=ev.StepsToLive(1, every=2)) for _ in range(2))
    layer.table.insert([9], [[5, 5, 5]])
    for _ in range(2):
        train(layer, ev.optimizers.SGD(), [1])
    twin.set_weights(layer.get_weights())
    assert (twin.table.version(9), twin.table.stats()["clock"]) == (2, 2)
    for _ in range(2):
        train(twin, ev.optimizers.SGD(), [1])
    equal(twin.table.snapshot().keys, [1])


def test_a_weak_row_goes_and_starts_over():
    layer = ones_layer(eviction=ev.L2Threshold(0.9))
    optimizer = ev.optimizers.GroupFtrl(
        0.1, l1_regularization_strength=2.0, l2_regularization_strength=1e-5
    )
    train(layer, optimizer, [0, 0, 0, 1, 1, 2])
    layer.table.evict()
    equal(layer.table.snapshot().keys, [0, 1])
    close(layer([0, 1, 2])[:, 0], [0.8282884, 0.7927219, 1.0], 1e-6)


def test_the_weight_rule_keeps_equality_and_skips_waiting_keys():
    layer = ones_layer(2, admission=ev.CounterFilter(2), eviction=ev.L2Threshold(1.0, every=1))
    layer.table.insert([1, 2], [[1, 1], [1, 0.99]])
    train(layer, ev.optimizers.SGD(), [3])
    rows = layer.table.snapshot()
    equal([rows.keys, rows.filtered_keys], [[1], [3]])


@pytest.mark.parametrize(("policy", "kept"), [("lru", [3, 4, 5]), ("lfu", [1, 4, 5])])
def test_capacity_follows_its_policy_and_spares_the_last_step(policy, kept):
    layer, optimizer = ones_layer(eviction=ev.Capacity(3, policy)), ev.optimizers.SGD()
    for ids in ([1, 1], [2, 3], [4, 5]):
        train(layer, optimizer, ids)
    equal(layer.table.snapshot().keys, kept)


def test_fit_keeps_a_table_bounded_with_no_callback():
    layer = ones_layer(admission=ev.CounterFilter(2), eviction=ev.Capacity(100))
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    model.compile(ev.optimizers.SGD(), "mse")
    ids = np.random.default_rng(0).integers(0, 2000, 20_000)
    model.fit(ids, np.zeros((len(ids), 3)), batch_size=200, verbose=0)
    stats = layer.table.stats()
    assert 97 <= stats["rows"] <= 100 and 388 <= stats["waiting_keys"] <= 400
    assert stats["admitted_keys"] - stats["evicted_keys"] == stats["rows"]


def test_memory_is_flat_over_fifty_million_ids():
    run_python("""
        import tensorflow as tf, tf_embedvar as ev
        from helpers import resident_bytes, train
        layer = ev.EmbeddingVariable(4, eviction=ev.Capacity(500_000))
        optimizer, sizes = ev.optimizers.Adagrad(), []
        step = tf.function(lambda first: train(layer, optimizer, first + tf.range(50_000)))
        for first in range(0, 50_000_000, 50_000):
            step(tf.constant(first))
            sizes.append(resident_bytes())
        assert layer.table.stats()["admitted_keys"] == 50_000_000
        assert max(sizes[100:]) - max(sizes[:100]) < 10e6, sizes[::100]
    """)
