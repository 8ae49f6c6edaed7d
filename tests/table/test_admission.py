"""Filters. The worked figures are DeepRec's."""

import keras
import numpy as np
import pytest
from helpers import close, equal, ones_layer, train

import tf_embedvar as ev

FILTERS = {
    "counter": ev.CounterFilter,
    "bloom": lambda count, **options: ev.BloomFilter(count, expected_keys=5, **options),
}


@pytest.fixture(params=FILTERS)
def make_filter(request):
    return FILTERS[request.param]


def test_the_admitting_step_applies_its_whole_gradient(make_filter):
    layer, optimizer = ones_layer(admission=make_filter(3)), ev.optimizers.Adagrad(0.1)
    equal(train(layer, optimizer, [1, 1, 1, 1, 2, 2, 2, 3, 3, 4]), 0)
    close(layer([1, 2, 3, 4])[:, 0], [0.9000780, 0.9001386, 0, 0], 1e-6)
    assert (layer.table.size(), layer.table.stats()["admitted_keys"]) == (2, 2)
    equal(layer.table.tier([1, 3]), [0, -1])


def test_a_waiting_key_reads_the_default_value(make_filter):
    layer, optimizer = (
        ones_layer(admission=make_filter(3, default_value=0.2)),
        ev.optimizers.SGD(0.1),
    )
    close([train(layer, optimizer, [1])[0, 0] for _ in range(4)], [0.2, 0.2, 0.2, 0.8])
    assert layer.table.frequency(1) == 4


@pytest.mark.parametrize("min_count", [3, 256, 70_000])
def test_any_threshold_fits_and_a_key_with_a_row_always_trains(make_filter, min_count):
    layer = ones_layer(admission=make_filter(min_count))
    optimizer = ev.optimizers.AdagradDecay(0.1)
    for ids in ([1] * (min_count - 2), [1]):
        train(layer, optimizer, ids)
        assert layer.table.size() == 0
    train(layer, optimizer, [1] + [2] * min_count)
    close(layer([1]), 0.9012270, 1e-6)
    burst = layer([2])
    train(layer, optimizer, [2])
    assert (layer([2]) < burst).numpy().all()


def test_waiting_keys_are_counted_stamped_and_listed():
    layer, optimizer = ones_layer(admission=ev.CounterFilter(3)), ev.optimizers.Adagrad()
    for ids in ([1, 2, 3], [1, 3, 5], [1, 5, 7]):
        train(layer, optimizer, ids)
    equal(layer.table.frequency(range(1, 8)), [3, 1, 2, 0, 2, 0, 1])
    equal(layer.table.version(range(1, 8)), [2, 0, 1, -1, 2, -1, 2])
    rows = layer.table.snapshot()
    equal(rows.keys, [1])
    equal([rows.filtered_keys, rows.filtered_frequencies], [[2, 3, 5, 7], [1, 2, 2, 1]])
    assert layer.table.stats()["waiting_keys"] == 4


def test_insert_admits_and_a_gradient_that_is_not_finite_is_not_counted():
    layer, optimizer = ones_layer(admission=ev.CounterFilter(3)), ev.optimizers.SGD()
    train(layer, optimizer, [1, 2])
    train(layer, optimizer, [2, 2, 3], gradient=np.nan)
    layer.table.insert([1], [[5, 5, 5]])
    equal([layer([1, 2, 3])[:, 0], layer.table.frequency([1, 2, 3])], [[5, 0, 0], [1, 1, 0]])


@pytest.mark.parametrize("rate", [0.9, 0.1, 0.01, 1e-3, 1e-12])
def test_a_full_bloom_filter_errs_at_its_rate_and_never_admits_late(rate):
    count, optimizer = 400_000, ev.optimizers.SGD()
    layer = ones_layer(1, admission=ev.BloomFilter(2, count, rate))
    before = layer.table.stats()["bytes"]
    train(layer, optimizer, range(count))  # a step reads all its estimates before it raises any
    assert (layer.table.size(), layer.table.stats()["bytes"]) == (0, before)
    train(layer, optimizer, range(count, 2 * count))
    assert rate * count / 5 - 1 < int(layer.table.size()) <= rate * count
    train(layer, optimizer, range(count))
    equal(layer.table.tier(range(count)), 0)


def test_bloom_cells_halve_once_in_a_lifetime():
    layer = ones_layer(admission=ev.BloomFilter(5, 100), eviction=ev.StepsToLive(2))
    optimizer = ev.optimizers.SGD()
    for ids in ([1] * 4 + [2] * 4, [], [1] * 2 + [2] * 3):
        train(layer, optimizer, ids)
    equal(layer.table.tier([1, 2]), [-1, 0])


@pytest.mark.parametrize(
    ("admission", "admitted", "then"),
    [
        (None, [1, 2, 3], [1, 2, 3, 4]),
        (ev.CounterFilter(2), [1, 2], [1, 2, 3]),
        (ev.CounterFilter(9), [1], [1]),
        (ev.BloomFilter(3, 100), [1], [1, 2]),
    ],
)
def test_waiting_keys_restore_under_another_threshold(admission, admitted, then):
    source, target = ones_layer(admission=ev.CounterFilter(3)), ones_layer(admission=admission)
    train(source, ev.optimizers.Adagrad(), [1, 1, 1, 2, 2, 3])
    target.set_weights(source.get_weights())
    rows = target.table.snapshot()
    equal(rows.keys, admitted)
    equal(rows.values[1:], 1)
    close(rows.slots["accumulator"][1:], 0.1)
    train(target, ev.optimizers.Adagrad(), [2, 3, 4])
    equal(target.table.snapshot().keys, then)


@pytest.mark.parametrize("admission", [(3, 10**5), (3, 10**6), (3, 70_000), (300, 10**5)])
def test_a_restore_replaces_bloom_cells_and_loses_no_count(admission):
    source = ones_layer(admission=ev.BloomFilter(3, 10**5))
    target, optimizer = ones_layer(admission=ev.BloomFilter(*admission)), ev.optimizers.SGD()
    train(source, optimizer, [*range(100)] * 2)
    train(target, ev.optimizers.SGD(), [*range(100, 200)] * 2)
    target.set_weights(source.get_weights())
    train(target, ev.optimizers.SGD(), [*range(200)] * (admission[0] - 2))
    equal(target.table.snapshot().keys, range(100))


def test_options_survive_a_config_and_storage_does_not(tmp_path):
    options = {
        "admission": ev.BloomFilter(np.int64(3), 1000, 0.1, -1),
        "eviction": (ev.StepsToLive(5, 2), ev.L2Threshold(0.5), ev.Capacity(9, "lfu")),
        "row_dtype": "bfloat16",
    }
    layer = ones_layer(storage=ev.Storage(1000, tmp_path), **options)
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    assert str(tmp_path) not in model.to_json()
    (copy,) = keras.models.model_from_json(model.to_json()).layers
    assert {name: getattr(copy, name) for name in options} == options
    assert copy.storage == ev.Storage()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ev.CounterFilter(0), "CounterFilter: `min_count`"),
        (lambda: ev.CounterFilter(2, np.nan), "`default_value`"),
        (lambda: ev.BloomFilter(2, 10**12), "`expected_keys`"),
        (lambda: ev.BloomFilter(2, 5, 1), "`false_positive_rate`"),
        (lambda: ev.StepsToLive(5, every=0), "StepsToLive: `every`"),
        (lambda: ev.L2Threshold(-1), "`threshold`"),
        (lambda: ev.Capacity(5, "LRU"), "'lru', 'lfu'"),
        (lambda: ev.Storage(dram_bytes=5), "needs `ssd_path`"),
        (lambda: ev.Storage(ssd_path="folder"), "needs `dram_bytes`"),
        (lambda: ev.Storage(5, "s3://bucket"), "local folder"),
        (lambda: ev.Storage(5, "folder", cold="leveldb"), "'rocksdb'"),
        (lambda: ones_layer(name="a", admission=3), "'a': `admission` must be `ev.CounterFilter`"),
        (lambda: ones_layer(eviction=[ev.CounterFilter(2)]), "`eviction` must be"),
        (lambda: ones_layer(eviction=[ev.Capacity(2), ev.Capacity(3)]), "at most once"),
        (lambda: ones_layer(row_dtype="int8"), "`row_dtype`"),
        (lambda: ones_layer(storage=ev.Storage(hbm_bytes=5)), "needs a GPU"),
    ],
)
def test_bad_options_are_refused_when_made(make, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        make()
