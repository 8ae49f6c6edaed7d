"""The methods of `ev.Table`, and initial rows."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import EXTREME_KEYS, assert_same_rows, close, equal, ones_layer, run_python, train

import tf_embedvar as ev


def test_lookups_and_inspection_create_nothing():
    layer = ones_layer()
    for ids in ([1, 2, 3], [1, 3, 5], [1, 5, 7]):
        layer(ids)
    table = layer.table
    equal([table.frequency([1]), table.version([1]), table.tier([1])], [[0], [-1], [-1]])
    assert table.size() == 0
    assert table.snapshot().values.shape == (0, 3)
    assert list(table.chunks()) == []
    train(layer, ev.optimizers.Adagrad(), [0, 1, 2, 5, 6, 7])
    assert (table.size(), table.tier(1)) == (6, 0)


def test_insert_keeps_slots_and_counts_and_remove_forgets_them():
    layer, optimizer = ones_layer(), ev.optimizers.Adagrad(initial_accumulator_value=0.5)
    train(layer, optimizer, [1, 1])
    layer.table.insert([1, 2, 2], [[7] * 3, [8] * 3, [9] * 3])
    rows = layer.table.snapshot()
    equal([rows.values[:, 0], rows.slots["accumulator"][:, 0]], [[7, 9], [16.5, 0.5]])
    equal([rows.frequencies, rows.versions], [[2, 0], [0, -1]])
    layer.table.remove([1, 1, 404])
    equal(layer([1]), 1)
    train(layer, optimizer, [1])
    equal(layer.table.snapshot().slots["accumulator"][0], 4.5)
    assert layer.table.frequency(1) == 1


def test_methods_take_ids_as_layers_do_and_work_in_a_graph():
    table, ids = ones_layer(2).table, tf.ragged.constant([["a", "b"], [], ["c"]])

    @tf.function
    def work():
        table.insert(ids, table.lookup(ids) * 3)
        table.remove([["b"]])
        return table.size(), table.lookup(ids), table.tier(ids.to_sparse())

    size, rows, tiers = work()
    assert size == 2
    assert rows.to_list() == [[[3, 3], [1, 1]], [], [[3, 3]]]
    equal(tiers.values, [0, -1, 0])


def test_chunks_are_bounded_and_copy_a_table_that_then_trains_alike():
    source, copy = (ev.EmbeddingVariable(8, seed=1) for _ in range(2))
    ids = np.concatenate([EXTREME_KEYS, np.random.default_rng(0).integers(0, 9000, 20_000)])
    for _ in range(2):
        train(source, ev.optimizers.AdagradDecay(accumulator_decay_step=3), ids)
    chunks = list(source.table.chunks(max_bytes=50_000))
    assert max(rows.values.nbytes for rows in chunks) < 25_000
    assert sum(len(rows.keys) for rows in chunks) == len(set(ids))
    for rows in chunks:
        rows.slots = dict(reversed(rows.slots.items()))
        copy.table.write(rows)
    for layer in (source, copy):
        train(layer, ev.optimizers.AdagradDecay(accumulator_decay_step=3), ids[:99] + 1)
    assert_same_rows(copy.table, source.table)


def test_write_raises_the_clock_and_admits_waiting_keys():
    layer = ones_layer()
    rows = ev.Rows([1], [[5, 5, 5]], [2**40], [2**41], filtered_keys=[2], filtered_frequencies=[3])
    layer.table.write(rows)
    train(layer, ev.optimizers.SGD(0.5), [1])
    equal(layer([1, 2])[:, 0], [4, 1])
    equal(layer.table.frequency([1, 2]), [2**40 + 1, 3])
    assert layer.table.version(1) == 2**41 + 1


def test_written_slots_are_not_taken_for_those_of_another_optimizer():
    layer = ones_layer()
    layer.table.write(ev.Rows([1], [[1, 1, 1]], slots={"accumulator": [[9, 9, 9]]}))
    train(layer, ev.optimizers.Ftrl(), [1])
    close(layer.table.snapshot().slots["accumulator"], 4.1)


def test_clear_keeps_the_clock_and_close_ends_all_use():
    layer, optimizer = ones_layer(name="brief"), ev.optimizers.Adam()
    train(layer, optimizer, [1])
    layer.table.clear()
    train(layer, optimizer, [2])
    equal(layer.table.version([1, 2]), [-1, 1])
    traced = tf.function(lambda: layer([1]))
    traced()
    layer.table.close()
    layer.table.close()
    with pytest.raises(ValueError, match="'brief' was closed"):
        layer([1])
    with pytest.raises(tf.errors.FailedPreconditionError, match="closed"):
        traced()


def test_initial_rows_depend_on_the_seed_and_the_key_alone():
    first, same, other = (ev.EmbeddingVariable(8, seed=seed) for seed in (1, 1, 2))
    train(same, ev.optimizers.SGD(0.0), [5, 6, 2**40])
    equal(first([2**40])[0], same([7, 2**40])[1])
    assert not np.array_equal(first([5]), other([5]))


def test_an_unseeded_layer_follows_the_global_seed():
    def draw(seed):
        keras.utils.set_random_seed(seed)
        return [ev.EmbeddingVariable(8)([1]).numpy().tolist() for _ in range(2)]

    assert draw(1) == draw(1) != draw(2)
    assert draw(1)[0] != draw(1)[1]


def test_a_million_keys_start_distinct_and_as_the_initializer_asks():
    initializer = keras.initializers.RandomNormal(mean=2.0, stddev=0.5)
    rows = ev.EmbeddingVariable(8, embeddings_initializer=initializer)(np.arange(10**6)).numpy()
    assert len(np.unique(rows.view("V32"))) > 0.999 * 10**6
    close([rows.mean(), rows.std()], [2, 0.5], 0.02)


@pytest.mark.parametrize("width", [3, 20])
def test_stock_ops_can_repeat_the_initial_rows(width):
    def mix(x):
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            x = (x ^ tf.bitwise.right_shift(x, shift)) * tf.constant(factor, tf.uint64)
        return x

    sample = np.random.default_rng(0).normal(size=(256, width)).astype("float32")
    layer = ev.EmbeddingVariable(width, seed=77, embeddings_initializer=lambda *_, **__: sample)
    hashes = mix(mix(tf.bitcast(EXTREME_KEYS, tf.uint64)) + 77)
    picks = tf.bitcast(hashes, tf.uint8).numpy()[:, 8 * np.arange(width) // width]
    equal(layer(EXTREME_KEYS), sample[picks, np.arange(width)])


def test_initializer_rows_gives_deeprecs_scheme():
    initializer = keras.initializers.GlorotUniform(seed=3)
    layer = ev.EmbeddingVariable(3, embeddings_initializer=initializer, initializer_rows=8, seed=9)
    expected = initializer((8, 3)).numpy()[[0, 1, 2, 5, 6, 7, 0, 1, 2, 7, 0]]
    equal(layer([0, 1, 2, 5, 6, 7, 8, 9, 10, -1, -(2**63)]), expected)


def test_memory_is_small_for_three_rows_bounded_per_key_and_given_back():
    run_python("""
        import numpy as np, tf_embedvar as ev
        from helpers import resident_bytes, train
        optimizer = lambda: ev.optimizers.Adagrad()
        train(ev.EmbeddingVariable(16), optimizer(), np.arange(20_000))

        start, small = resident_bytes(), []
        for _ in range(200):
            small.append(ev.EmbeddingVariable(16))
            train(small[-1], optimizer(), [1, 2, 3])
        assert (resident_bytes() - start) / 200 < 100_000

        layer, adagrad = ev.EmbeddingVariable(16), optimizer()
        start, batches = resident_bytes(), [range(n, n + 20_000) for n in range(0, 10**7, 20_000)]
        for keys in batches:
            train(layer, adagrad, keys)
            overhead = (resident_bytes() - start) / keys.stop - 2 * 16 * 4
            assert keys.stop < 2 * 10**6 or overhead <= 40, (keys.stop, overhead)
        for keys in batches:
            layer.table.remove(keys)
        assert resident_bytes() - start < 20e6
    """)
