"""Checkpoints of tables on SSD, whose sealed segments are linked."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from helpers import STORAGES, assert_same_rows, equal, files_of, run_python, train

import tf_embedvar as ev
from tf_embedvar.table.rows import merge_sorted

KEYS = 6000


def tiered_layer(folder, **options):
    layer = ev.EmbeddingVariable(5, name="t", storage=ev.Storage(9000, folder), **options)
    optimizer, rng = ev.optimizers.Adam(0.1), np.random.default_rng(0)
    for ids in [*np.split(np.arange(KEYS), 10), *rng.integers(0, KEYS, (9, 500))]:
        train(layer, optimizer, ids)
    return layer


def links_in(prefix):
    return sum(file.stat().st_nlink > 1 for file in files_of(prefix))


@pytest.mark.parametrize("row_dtype", ["float32", "float16"])
def test_a_moved_checkpoint_restores_anywhere_with_the_training_folder_gone(row_dtype, tmp_path):
    options = {"row_dtype": row_dtype, "admission": ev.CounterFilter(2)}
    layer = tiered_layer(tmp_path / "ssd", **options)
    rows = layer.table.snapshot()
    assert links_in(tf.train.Checkpoint(layer).write(str(tmp_path / "old/ckpt"))) > 1
    for _ in range(3):
        train(layer, ev.optimizers.Adam(), range(KEYS))
    layer.table.close()
    (tmp_path / "ssd").rmdir()
    path = f"{shutil.move(tmp_path / 'old', tmp_path / 'new')}/ckpt"
    for make_storage in STORAGES.values():
        twin = ev.EmbeddingVariable(
            5, admission=options["admission"], storage=make_storage(tmp_path)
        )
        tf.train.Checkpoint(twin).read(path).assert_consumed()
        assert_same_rows(twin.table, rows)
    assert_same_rows(merge_sorted(list(ev.checkpoint.read_rows(path, "t"))), rows)
    reader = tf.train.load_checkpoint(path)  # which checks the entries against their checksums
    assert all(np.size(reader.get_tensor(key)) for key in reader.get_variable_to_shape_map())


@pytest.mark.parametrize("how", ["traced", "async", "remote", "new optimizer"])
def test_other_ways_to_save_it(how, tmp_path):
    layer, twin = tiered_layer(tmp_path / "ssd"), ev.EmbeddingVariable(5)
    checkpoint, path = tf.train.Checkpoint(layer), str(tmp_path / "ckpt")
    if how == "new optimizer":
        train(layer, ev.optimizers.Ftrl(), range(3000))
    if how == "traced":
        tf.function(lambda: checkpoint.write(path))()
    else:
        path = "ram://segments/ckpt" if how == "remote" else path
        checkpoint.write(path, tf.train.CheckpointOptions(enable_async=how == "async"))
        checkpoint.sync()
    tf.train.Checkpoint(twin).read(path).expect_partial()
    assert_same_rows(twin.table, layer.table)


def test_old_checkpoints_leave_nothing_behind(tmp_path):
    layer = tiered_layer(tmp_path / "ssd")
    checkpoint = tf.train.Checkpoint(layer=layer)
    manager = tf.train.CheckpointManager(checkpoint, tmp_path / "kept", max_to_keep=1)
    for keys in (KEYS, 1000, 0, 0):
        layer.table.remove(range(keys, KEYS))
        manager.save()
        checkpoint.write(str(tmp_path / "same/ckpt"))
    assert len(list((tmp_path / "kept").iterdir())) == 1 + 3
    assert len(list((tmp_path / "same").iterdir())) == 3


def test_a_damaged_segment_fails_the_save_and_spares_the_last_checkpoint(tmp_path):
    layer = tiered_layer(tmp_path / "ssd")
    segment = max(tmp_path.rglob("*.segment"), key=lambda path: path.stat().st_size)
    path = tf.train.Checkpoint(ev.EmbeddingVariable(5)).write(str(tmp_path / "saved/ckpt"))
    before = files_of(path)
    with segment.open("r+b") as file:
        file.write(b"damage" * 999)
    with pytest.raises(tf.errors.DataLossError, match=str(segment)):
        tf.train.Checkpoint(layer).write(path)
    assert sorted((tmp_path / "saved").iterdir()) == before
    tf.train.Checkpoint(layer).read(path)


def test_cutting_or_flipping_any_file_of_the_table_is_an_error_that_names_it(tmp_path):
    layer, twin = tiered_layer(tmp_path / "ssd"), ev.EmbeddingVariable(5)
    rows, rng = layer.table.snapshot(), np.random.default_rng(0)
    path = tf.train.Checkpoint(layer).write(str(tmp_path / "ckpt"))
    layer.table.close()
    *shards, _, _ = files_of(path)  # the last two are TensorFlow's own
    for file in shards:
        sound = file.read_bytes()
        for position in [0, len(sound) - 1, *rng.integers(0, len(sound), 3)]:
            flipped = bytes([sound[position] ^ 1 << rng.integers(8)])
            for tail in (b"", flipped + sound[position + 1 :]):
                file.write_bytes(sound[:position] + tail)
                twin.table.clear()
                with pytest.raises(tf.errors.DataLossError, match=str(file)):
                    tf.train.Checkpoint(twin).read(path)
                try:
                    assert twin.table.size() == 0
                except tf.errors.FailedPreconditionError as error:
                    assert "incomplete" in error.message
        file.write_bytes(sound)
    tf.train.Checkpoint(twin).read(path)
    assert_same_rows(twin.table, rows)


def test_saving_while_another_thread_trains_and_compacts(tmp_path):
    layer = ev.EmbeddingVariable(
        64, embeddings_initializer="zeros", storage=ev.Storage(10**6, tmp_path)
    )
    twin, optimizer = ev.EmbeddingVariable(64), ev.optimizers.SGD(1.0)
    manager = ev.checkpoint.IncrementalManager(tf.train.Checkpoint(layer), tmp_path / "saved", 1)
    train(layer, optimizer, range(40_000), gradient=-1.0)

    def work():
        for ids in np.random.default_rng(0).integers(0, 40_000, (100, 2000)):
            train(layer, optimizer, ids, gradient=-1.0)

    with ThreadPoolExecutor() as pool:
        training = pool.submit(work)
        while not training.done():
            for save in (manager.save, manager.save_delta):
                tf.train.Checkpoint(twin).read(save())
                rows = twin.table.snapshot()
                equal(rows.keys, range(40_000))
                equal(rows.values.T, [rows.frequencies] * 64)
        training.result()
    tf.train.Checkpoint(twin).read(manager.save_delta())
    assert_same_rows(twin.table, layer.table)


@pytest.mark.parametrize("tiered", [False, True])
def test_saving_and_restoring_need_little_memory(tiered, tmp_path):
    code = """
        import os, keras, numpy as np, tensorflow as tf, tf_embedvar as ev
        from helpers import peak_beyond
        os.chdir(sys.argv[1])
        storage = ev.Storage(10**7, "ssd") if sys.argv[2] == "True" else None
        layer = ev.EmbeddingVariable(32, storage=storage)
        model = keras.Sequential([keras.Input((), dtype="int64"), layer])
        for keys in np.split(np.arange(2_000_000), 100):
            layer.table.insert(keys, np.ones((len(keys), 32), "float32"))
        checkpoint = tf.train.Checkpoint(model)
        for use, path in [
            (checkpoint.write, "ckpt"),
            (checkpoint.read, "ckpt"),
            (model.save_weights, "a.weights.h5"),
            (model.load_weights, "a.weights.h5"),
        ]:
            extra = peak_beyond(lambda: use(path))
            assert extra < 128e6 and layer.table.size() == 2_000_000, (use, extra)
    """
    run_python(code, tmp_path, tiered)
