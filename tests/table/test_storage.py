"""The SSD tier: which rows it keeps where, its budgets, its files, and a disk that fails."""

import contextlib
import os
import resource
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    STORAGES,
    assert_same_model,
    assert_same_rows,
    click_model,
    equal,
    fit,
    ones_layer,
    run_python,
    tables_of,
    train,
)

import tf_embedvar as ev


def files_in(folder, pattern="*.segment"):
    return sorted(folder.rglob(pattern), key=lambda path: int(path.stem))


@contextlib.contextmanager
def limited(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def test_deeprecs_worked_case(tmp_path):
    layer, optimizer = ones_layer(30, storage=ev.Storage(1024, tmp_path)), ev.optimizers.Adagrad()
    for ids in ([1, 2, 3], [1, 2, 4], [1, 2, 2], [1, 2, 5]):
        train(layer, optimizer, ids)
    equal(layer.table.tier(range(1, 7)), [0, 0, 1, 0, 0, -1])
    before = layer.table.stats()
    layer([3, 3, 1, 6])
    after = layer.table.stats()
    assert layer.table.tier(3) == 0
    assert [after[name] - before[name] for name in ("hits", "misses", "rows")] == [1, 2, 0]
    assert [after[name] for name in ("dram_rows", "dram_bytes", "ssd_rows")] == [4, 960, 1]
    assert after["ssd_bytes"] == sum(path.stat().st_size for path in files_in(tmp_path))


@pytest.mark.parametrize(("policy", "kept"), [("lfu", 0), ("lru", 1)])
def test_the_policy_decides_whether_frequent_rows_outstay_recent_ones(policy, kept, tmp_path):
    layer = ones_layer(4, storage=ev.Storage(100_000 * 32, tmp_path, policy=policy))
    optimizer = ev.optimizers.SGD()
    train(layer, optimizer, [*range(1000)] * 3)
    for first in range(1000, 400_000, 10_000):
        train(layer, optimizer, range(first, first + 10_000))
    equal(layer.table.tier(range(1000)), kept)


def test_serving_a_table_larger_than_memory_soon_writes_nothing(tmp_path):
    layer, rows = ones_layer(storage=ev.Storage(3000, tmp_path)), np.arange(6000.0).reshape(-1, 3)
    layer.table.insert(range(2000), rows)
    sizes = []
    for _ in range(4):
        for ids in np.split(np.arange(2000), 20):
            equal(layer(ids), rows[ids])
        sizes.append(layer.table.stats()["ssd_bytes"])
    assert sizes[1] == sizes[3]


def test_a_scope_gives_storage_to_a_loaded_model(tmp_path):
    model = click_model(ev.optimizers.Adam())
    fit(model)
    model.save(tmp_path / "model.keras")
    with ev.storage_scope(ev.Storage(300, tmp_path / "ssd")):
        loaded = keras.saving.load_model(tmp_path / "model.keras")
        assert ones_layer(storage=ev.Storage()).storage == ev.Storage()
    assert ones_layer().storage == ev.Storage()
    assert all(table.stats()["ssd_rows"] > 0 for table in tables_of(loaded).values())
    assert_same_model(loaded, model)


def test_mapped_rows_are_in_files_that_shrink(tmp_path):
    layer = ones_layer(64, storage=ev.Storage(mmap_path=tmp_path))
    train(layer, ev.optimizers.Adagrad(), range(10_000))
    assert sum(path.stat().st_size for path in files_in(tmp_path, "*.mapping")) > 10_000 * 512
    layer.table.remove(range(10_000))
    assert sum(path.stat().st_size for path in files_in(tmp_path, "*.mapping")) < 10_000


def test_memory_disk_and_open_files_stay_bounded_over_ten_rewrites(tmp_path):
    code = """
        import os, pathlib, resource, numpy as np, tensorflow as tf, tf_embedvar as ev
        from helpers import resident_bytes, train
        keys, row_bytes, folder = 2_000_000, 128, pathlib.Path(sys.argv[1])
        budget, rng = keys * row_bytes // 10, np.random.default_rng(0)
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        warm_up = ev.EmbeddingVariable(16, storage=ev.Storage(10**6, folder))
        for _ in range(20):
            train(warm_up, ev.optimizers.Adagrad(), rng.integers(0, 10**5, 20_000))
        warm_up.table.close()

        order = np.arange(keys)
        start = resident_bytes()
        layer = ev.EmbeddingVariable(16, storage=ev.Storage(budget, folder))
        optimizer, memory, disk = ev.optimizers.Adagrad(), [], []
        for _ in range(11):
            rng.shuffle(order)
            for ids in np.split(order, 200):
                train(layer, optimizer, ids)
                memory.append((resident_bytes() - start - budget) / keys)
                disk.append(sum(f.stat().st_size for f in folder.rglob("*")) / keys / row_bytes)
        print(max(memory), max(disk))
        assert max(memory) <= 40 and max(disk) <= 2, (max(memory), max(disk))

        for ids in np.split(order, 200):
            assert (layer.table.frequency(ids) == 11).numpy().all()
            layer.table.remove(ids)
        assert not list(folder.rglob("*.segment"))
        assert resident_bytes() - start < 20e6, resident_bytes() - start
    """
    print(run_python(code, tmp_path))
    assert list(tmp_path.iterdir()) == []


def test_only_the_files_of_a_dead_process_are_reclaimed(tmp_path):
    code = """
import sys, tf_embedvar as ev
table = ev.EmbeddingVariable(1, storage=ev.Storage(100, sys.argv[1], mmap_path=sys.argv[1])).table
table.insert(range(999), [[7]] * 999)
print("ready", flush=True)
input()
print(table.snapshot().values.sum(), flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], **pipes) as child:
        try:
            assert child.stdout.readline() == "ready\n"
            (theirs,) = tmp_path.iterdir()
            users = [tmp_path / "1.segment", tmp_path / "tf_embedvar-1/1.segment", theirs / "notes"]
            for path in users:
                path.parent.mkdir(exist_ok=True)
                path.write_text("mine")
            layers = [ones_layer(1, storage=ev.Storage(100, tmp_path)) for _ in range(2)]
            for value, layer in enumerate(layers):
                layer.table.insert(range(999), [[value]] * 999)
            layers[0].table.close()
            child.stdin.write("\n")
            assert child.stdout.readline() == "6993.0\n"
        finally:
            child.kill()
    ones_layer(storage=ev.Storage(100, tmp_path)).table.close()
    equal(layers[1](range(999)), 1)
    layers[1].table.close()
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == set(users)


@pytest.mark.parametrize("storage", ["segments", "rocksdb", "mapped"])
def test_a_full_disk_is_named_loses_no_row_and_passes(storage, tmp_path):
    layer, twin = ones_layer(16, storage=STORAGES[storage](tmp_path)), ones_layer(16)
    optimizer, twins_optimizer = ev.optimizers.Adagrad(), ev.optimizers.Adagrad()

    def step(first):
        train(layer, optimizer, range(first, first + 50))
        train(twin, twins_optimizer, range(first, first + 50))

    step(0)
    with limited(resource.RLIMIT_FSIZE, 3000):
        for _ in range(2):
            with pytest.raises(tf.errors.ResourceExhaustedError, match=str(tmp_path)):
                for first in range(30, 3000, 30):
                    step(first)
            equal(layer(range(3000)), twin(range(3000)))
            assert_same_rows(layer.table, twin.table)
    for first in range(0, 3000, 300):
        step(first)
    assert_same_rows(layer.table, twin.table)
    assert layer.table.stats()["dram_bytes"] <= (layer.storage.dram_bytes or np.inf)


@pytest.mark.parametrize("storage", ["segments", "rocksdb", "mapped"])
def test_a_folder_that_cannot_be_written_is_named(storage, tmp_path):
    (tmp_path / "file").touch()
    for folder in (tmp_path / "file" / "below", "/proc"):
        with pytest.raises(tf.errors.FailedPreconditionError, match=f"'clicks'.*'{folder}"):
            ones_layer(name="clicks", storage=STORAGES[storage](folder))


@pytest.mark.parametrize("damage", ["cut", 0, 9, 20, -1])
def test_a_damaged_segment_is_named_and_gives_no_row(damage, tmp_path):
    layer = ones_layer(storage=ev.Storage(1, tmp_path))
    layer.table.insert(range(5000), np.zeros((5000, 3)))
    path = files_in(tmp_path)[0]
    if damage == "cut":
        os.truncate(path, path.stat().st_size - 1)
    else:
        data = bytearray(path.read_bytes())
        data[damage] ^= 4
        path.write_bytes(data)
    uses = [
        lambda: layer(range(5000)),
        lambda: layer.table.insert(range(5000), np.ones((5000, 3))),
        layer.table.snapshot,
    ]
    for use in uses:
        with pytest.raises(tf.errors.DataLossError, match=str(path)):
            use()
    layer.table.write(ev.Rows(range(5000), np.full((5000, 3), 2)))
    equal(layer(range(5000)), 2)


def test_a_damaged_database_is_named(tmp_path):
    layer = ones_layer(64, storage=ev.Storage(1, tmp_path, cold="rocksdb"))
    for ids in np.split(np.arange(60_000), 60):
        layer.table.insert(ids, np.zeros((1000, 64)))
    for path in files_in(tmp_path, "*.sst"):
        with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
            file.seek(100_000)
            file.write(b"damage")
    with pytest.raises(tf.errors.DataLossError, match=str(tmp_path)):
        layer.table.snapshot()


def test_without_rocksdb_the_option_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "librocksdb.so").write_text("Found first, and not a library." * 9)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
    code = """
        import pytest, tensorflow as tf, tf_embedvar as ev
        with pytest.raises(tf.errors.FailedPreconditionError, match="install librocksdb-dev"):
            ev.EmbeddingVariable(1, storage=ev.Storage(1, sys.argv[1], cold="rocksdb"))
    """
    run_python(code, tmp_path)
