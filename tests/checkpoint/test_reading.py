"""`list_tables`, `read_rows` and `warm_start`."""

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_same_rows, click_model, equal, fit, ones_layer, tables_of, train

import tf_embedvar as ev
from tf_embedvar.checkpoint import IncrementalManager, list_tables, read_rows, warm_start
from tf_embedvar.table.rows import merge_sorted


def by_deltas(model, folder):
    manager = IncrementalManager(tf.train.Checkpoint(model), folder)
    manager.save()
    fit(model, seed=5)
    manager.save_delta()


SAVERS = {
    "ckpt": lambda model, path: tf.train.Checkpoint(model).write(path),
    "managed": lambda m, path: tf.train.CheckpointManager(tf.train.Checkpoint(m), path, 1).save(),
    "deltas": by_deltas,
    "a.keras": lambda model, path: model.save(path),
    "unzipped": lambda model, path: model.save(path, zipped=False),
    "a.weights.h5": lambda model, path: model.save_weights(path),
    "a.weights.json": lambda model, path: model.save_weights(path, max_shard_size=8e-6),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_kind_of_file(name, tmp_path):
    model, path = click_model(ev.optimizers.Adam(), admission=ev.CounterFilter(3)), tmp_path / name
    fit(model)
    SAVERS[name](model, str(path))
    assert list_tables(path) == ["items", "users"]
    users = tables_of(model)["users"]
    assert_same_rows(merge_sorted(list(read_rows(path, "users"))), users)
    layer = ev.EmbeddingVariable(4, name="users", admission=ev.CounterFilter(3))
    warm_start(layer, path)
    assert_same_rows(layer.table, users)
    with pytest.raises(ValueError, match=r"no table called 'user'. It has \['items', 'users'\]"):
        warm_start(layer, path, "user")


def test_an_export_and_files_that_are_not_local(tmp_path):
    model = click_model(ev.optimizers.Adam())
    fit(model)
    model.export(tmp_path / "export", verbose=False)
    model.save(tmp_path / "a.keras")
    tf.io.gfile.copy(tmp_path / "a.keras", "ram://reading.keras")
    by_deltas(model, "ram://deltas")
    layer, items = ev.EmbeddingVariable(6), tables_of(model)["items"]
    warm_start(layer, "ram://deltas", "items")
    assert_same_rows(layer.table, items)
    exported, saved = (
        merge_sorted(list(read_rows(path, "items")))
        for path in (tmp_path / "export", "ram://reading.keras")
    )
    equal(exported.values, saved.values)
    assert (exported.slots, list(saved.slots)) == ({}, ["momentum", "velocity"])


def test_tables_with_one_name_go_by_their_object_paths(tmp_path):
    first, second, target = (ones_layer(name="same") for _ in range(3))
    second.table.insert([1], [[2, 2, 2]])
    path = tf.train.Checkpoint(a=first, b=second).write(str(tmp_path / "ckpt"))
    assert list_tables(path) == ["a/table/rows", "b/table/rows"]
    warm_start(target, path, "b/table/rows")
    equal(target([1]), 2)


@pytest.mark.parametrize("name", ["ckpt", "a.weights.h5"])
@pytest.mark.parametrize(("old", "new"), [(4, 6), (4, 2), (1, 3)])
def test_resizing_keeps_leading_columns_and_fills_the_rest_afresh(name, old, new, tmp_path):
    source = ev.EmbeddingVariable(old, name="t", storage=ev.Storage(1000, tmp_path / "ssd"))
    target = ev.EmbeddingVariable(new, name="t")
    train(source, ev.optimizers.AdagradDecay(initial_accumulator_value=0.5), range(9000))
    SAVERS[name](keras.Sequential([keras.Input((), dtype="int64"), source]), str(tmp_path / name))
    with pytest.raises(ValueError, match=f"width {new}, .* width {old}. Pass `resize=True`"):
        warm_start(target, tmp_path / name)
    initial = target(range(9001)).numpy()
    warm_start(target, tmp_path / name, resize=True)
    saved, rows = source.table.snapshot(), target.table.snapshot()
    equal(rows.values, np.hstack([saved.values[:, :new], initial[:-1, old:]]))
    equal(rows.slots["accumulator"], [([4.5] * old + [0.5] * new)[:new]] * 9000)
    assert rows.slots["accumulator_decay_power"].shape == (9000, 1)
    equal([rows.frequencies, rows.versions], [saved.frequencies, saved.versions])
    equal(target([9000]), initial[-1:])


@pytest.mark.parametrize("fault", ["dropped", "huge", "external", "cut", "absent"])
def test_a_weights_file_that_lies_is_named(fault, tmp_path):
    path, layer = tmp_path / "a.weights.h5", ones_layer(name="t")
    keras.Sequential([keras.Input((), dtype="int64"), layer]).save_weights(path)
    with h5py.File(path, "r+") as file:
        group = file["layers/embedding_variable/vars"]
        frame = group.pop("frame_1")[()]
        if fault == "huge":
            group.create_dataset("frame_1", (2**40,), "uint8", chunks=(1024,))
        elif fault == "external":
            frame.tofile(tmp_path / "outside")
            outside = [(tmp_path / "outside", 0, len(frame))]
            group.create_dataset("frame_1", frame.shape, "uint8", external=outside)
    if fault == "cut":
        path.write_bytes(path.read_bytes()[:-9])
    elif fault == "absent":
        path.unlink()
    for use in (lambda: list(read_rows(path, "t")), lambda: warm_start(layer, path)):
        with pytest.raises((tf.errors.DataLossError, FileNotFoundError), match=str(path)):
            use()
    sound = tf.train.Checkpoint(ones_layer(2, name="t")).write(str(tmp_path / "ckpt"))
    warm_start(layer, sound, resize=True)
    assert layer.table.size() == 0
