"""Deltas, their manager and its callback."""

import gc
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    STORAGES,
    assert_same_model,
    assert_same_rows,
    click_data,
    click_model,
    equal,
    files_of,
    fit,
    ones_layer,
    size_of,
    train,
)
from histories import OPTIONS, POOL, WIDTH, act, history

import tf_embedvar as ev
from tf_embedvar.checkpoint import IncrementalManager


def manage(layer, folder, **options):
    return IncrementalManager(tf.train.Checkpoint(layer=layer), folder, **options)


@pytest.mark.parametrize("number", range(len(OPTIONS)))
def test_base_and_deltas_equal_the_live_table(number, tmp_path):
    admission, rules = OPTIONS[number]
    storages = [make(tmp_path / "ssd") for make in STORAGES.values()] * 4
    layer, twin = (
        ev.EmbeddingVariable(WIDTH, admission=admission, eviction=rules, storage=storage)
        for storage in storages[number : number + 2]
    )
    managers = [manage(layer, tmp_path / name) for name in "ab"]
    rng, optimizer = np.random.default_rng(number), ev.optimizers.Adagrad(0.3)
    for event in history(number, 80):
        act(layer, optimizer, *event)
        if rng.random() < 0.08:
            optimizer = rng.choice([ev.optimizers.Adagrad, ev.optimizers.Ftrl])(
                0.3, initial_accumulator_value=rng.random()
            )
        if rng.random() < 0.4:
            manager = rng.choice(managers)
            assert manager.save_delta() == manage(twin, manager.directory).restore()
            assert_same_rows(twin.table, layer.table)
    manage(twin, Path(managers[0].save_delta()).parent).restore()
    for each in (layer, twin):  # which shows the Bloom cells too
        train(each, ev.optimizers.SGD(), np.tile(POOL, 2))
    assert_same_rows(twin.table, layer.table)


def test_deeprecs_worked_case(tmp_path):
    layer, twin, optimizer = ones_layer(), ones_layer(), ev.optimizers.Adagrad(0.1)
    manager = manage(layer, tmp_path)
    layer.table.insert([0], [[1.0] * 3])
    train(layer, optimizer, [1])
    manager.save()
    layer.table.insert([0], [[0.6] * 3])
    for key in (2, 3, 4):
        train(layer, optimizer, [key])
    tf.train.Checkpoint(layer=twin).read(manager.save_delta()).assert_consumed()
    np.testing.assert_allclose(twin.table.snapshot().values[:, 0], [0.6] + [0.9012270] * 4, 1e-6)


@pytest.mark.parametrize("admission", [None, ev.CounterFilter(2), ev.BloomFilter(2, 10**6)])
def test_a_deltas_size_follows_the_changes_also_after_a_restore(admission, tmp_path):
    layer, optimizer = ones_layer(16, admission=admission), ev.optimizers.Adam()
    layer.table.insert(range(100_000), np.ones((100_000, 16)))
    assert size_of(manage(layer, tmp_path).save()) > 100_000 * 64
    manager = manage(layer, tmp_path)
    manager.restore()
    for changed in (1000, 10, 0):
        for _ in range(3):
            train(layer, optimizer, range(100_000 - changed, 100_000 + changed))
        assert changed * 400 < size_of(manager.save_delta()) < 3000 + changed * 600


@pytest.fixture
def chain(tmp_path):
    """A table, and the paths of a full save and three deltas, in each of two folders."""
    paths = []
    for folder in ("foreign", "own"):
        layer = ones_layer()
        manager = manage(layer, tmp_path / folder)
        for key in range(4):
            layer.table.insert([key], [[key] * 3])
            paths.append(manager.save_delta())
    return layer, paths[4:], paths[:4]


def overwrite(source, target):
    for file in files_of(source):
        shutil.copy(file, target + file.name.removeprefix(Path(source).name))


@pytest.mark.parametrize("position", range(4))
@pytest.mark.parametrize("fault", ["missing", "repeated", "swapped", "foreign", "cut"])
def test_a_broken_chain_is_named_and_changes_nothing(fault, position, chain, tmp_path):
    layer, paths, foreign = chain
    path, other = paths[position], paths[position - 1]
    if fault == "missing":
        for file in files_of(path):
            file.unlink()
    elif fault == "cut":
        (_, file, _) = files_of(path)
        file.write_bytes(file.read_bytes()[:-1])
    else:
        overwrite(path, str(tmp_path / "spare"))
        overwrite(foreign[position] if fault == "foreign" else other, path)
        if fault == "swapped":
            overwrite(str(tmp_path / "spare"), other)
    layer.table.remove([0])
    named = f"{path}|{other}" if fault == "swapped" else path
    with pytest.raises(tf.errors.OpError, match=named):
        manage(layer, tmp_path / "own").restore()
    assert layer.table.size() == 3
    if position in (1, 2) and fault != "cut":  # the deltas themselves can tell
        with pytest.raises(tf.errors.OpError, match="own/"):
            tf.train.Checkpoint(layer=layer).read(paths[-1])


def test_a_shard_from_another_save_is_named(chain):
    layer, paths, _ = chain
    shard = shutil.copy(files_of(paths[2])[0], files_of(paths[3])[0])
    with pytest.raises(tf.errors.DataLossError, match=str(shard)):
        tf.train.Checkpoint(layer=layer).read(paths[3])


def test_a_damaged_or_lost_manifest_is_not_taken_for_an_empty_folder(chain, tmp_path):
    manifest = tmp_path / "own/tf_embedvar.manifest"
    manifest.write_bytes(manifest.read_bytes().replace(b"00000004", b"00000003"))
    for _ in range(2):
        for use in ("restore", "save"):
            with pytest.raises(tf.errors.DataLossError, match=str(manifest)):
                getattr(manage(chain[0], manifest.parent), use)()
        manifest.unlink(missing_ok=True)
    assert manage(chain[0], tmp_path / "new").restore() is None


def test_pruning_keeps_whole_chains_and_other_peoples_files(tmp_path):
    folder, layer = tmp_path / "first run", ones_layer()
    manager = manage(layer, folder, max_to_keep=2)
    for key in range(8):
        layer.table.insert([key], [[0] * 3])
        manager.save_delta() if key % 3 else manager.save()
        (folder / "full-00000001.notes").touch()
    assert len(manager.checkpoints) == 5
    kept = {file for path in manager.checkpoints for file in files_of(path)}
    assert {f.name for f in set(folder.iterdir()) - kept} == {
        "full-00000001.notes",
        "tf_embedvar.manifest",
    }
    for size, path in enumerate(manager.checkpoints, start=4):
        assert (manager.restore(path), layer.table.size()) == (path, size)
    manager.restore(manager.checkpoints[1])
    assert "full" in Path(manager.save_delta()).name


def test_a_failed_save_loses_no_change(tmp_path):
    layer, twin = ones_layer(), ones_layer()
    manager = IncrementalManager(tf.train.Checkpoint(layer=layer, z=twin), tmp_path)
    first = manager.save()
    layer.table.insert([1], [[5] * 3])
    with pytest.raises(tf.errors.DataLossError):  # which leaves it refusing to be saved
        twin.load_own_variables(
            {"frame_0": np.frombuffer(twin.get_weights()[0].flat[0].frames[0], "uint8")}
        )
    with pytest.raises(tf.errors.FailedPreconditionError):
        manager.save_delta()
    assert manager.checkpoints == [first]
    twin.table.clear()
    manager.save_delta()
    manage(twin, tmp_path).restore()
    equal(twin([1]), 5)


def test_a_table_that_missed_a_full_save_is_saved_whole(tmp_path):
    layer, twin = ones_layer(), ones_layer()
    layer.table.insert([1], [[5] * 3])
    manager = manage(layer, tmp_path, max_to_keep=1)
    manager.save()
    manager.checkpoint.layer = twin
    manager.save()
    manager.checkpoint.layer = layer
    manager.save_delta()
    manage(twin, tmp_path).restore()
    equal(twin([1]), 5)


@pytest.mark.parametrize(
    "options", [{}, {"admission": ev.CounterFilter(5), "row_dtype": "float16"}]
)
def test_a_delta_after_a_restore_under_other_options_has_what_that_changed(options, tmp_path):
    source, layer = (
        ev.EmbeddingVariable(3, admission=ev.CounterFilter(5)),
        ones_layer(name="t", **options),
    )
    train(source, ev.optimizers.SGD(), [1, 2] + [3] * 5)
    manage(source, tmp_path).save()
    manager = manage(layer, tmp_path)
    manager.restore()
    tf.train.Checkpoint(layer=source).read(manager.save_delta())
    assert_same_rows(source.table, layer.table)


def test_a_table_that_the_checkpoint_lacks_is_an_error(chain, tmp_path):
    checkpoint = tf.train.Checkpoint(renamed=ones_layer(name="items"))
    with pytest.raises(ValueError, match=r"nothing for the tables \['items'\]"):
        IncrementalManager(checkpoint, tmp_path / "own").restore()


def test_a_table_records_changes_only_while_a_manager_lives(tmp_path):
    layer = ones_layer()
    manager = manage(layer, tmp_path)
    layer.table.insert(range(999), np.ones((999, 3)))
    manager.save()
    before = layer.table.stats()["bytes"]
    layer.table.insert(range(999), np.ones((999, 3)))
    assert layer.table.stats()["bytes"] >= before + 999 * 8
    del manager
    gc.collect()
    assert layer.table.stats()["bytes"] == before


@pytest.mark.parametrize(("save_freq", "kinds"), [("epoch", "fddfd"), (5, "fdd"), (2, "fddfddf")])
def test_the_callback_saves_all_that_a_resumed_fit_needs(save_freq, kinds, tmp_path):
    model, resumed = (
        click_model(ev.optimizers.Adam(0.1), admission=ev.CounterFilter(2)) for _ in "ab"
    )
    callback = ev.callbacks.IncrementalCheckpoint(tmp_path, save_freq, full_every=3)
    fit(model, epochs=4, callbacks=[callback])
    assert "".join(Path(path).name[0] for path in callback.manager.checkpoints) == kinds
    serving = click_model(admission=ev.CounterFilter(2))
    IncrementalManager(tf.train.Checkpoint(model=serving), tmp_path).restore()
    equal(serving(click_data()[0]), model(click_data()[0]))
    fit(resumed, 7, callbacks=[ev.callbacks.IncrementalCheckpoint(tmp_path, restore=True)])
    fit(model, 7)
    assert_same_model(resumed, model)


class Collected(keras.Model):
    def __init__(self):
        super().__init__()
        self.tables = {"user": ev.EmbeddingVariable(4)}
        self.blocks = [[keras.layers.Dense(4), keras.layers.BatchNormalization()]]
        self.heads = [(keras.layers.Dense(1),)]

    def call(self, ids):
        dense, normalize = self.blocks[0]
        return self.heads[0][0](normalize(dense(self.tables["user"](ids))))


def test_layers_in_lists_and_dicts_resume(tmp_path):
    ids = np.arange(16)
    model, resumed, serving = Collected(), Collected(), Collected()

    def train_once(x, *callbacks):
        x.fit(ids, ids % 2, shuffle=False, verbose=0, callbacks=callbacks)

    for x in (model, resumed):
        x.compile(ev.optimizers.Adam(0.1), "mse")
    serving(ids)
    train_once(model, ev.callbacks.IncrementalCheckpoint(tmp_path / "saves"))
    resuming = ev.callbacks.IncrementalCheckpoint(tmp_path / "saves", restore=True)
    with pytest.raises(ValueError, match="call the model on a batch"):
        train_once(resumed, resuming)
    resumed(ids)
    train_once(resumed, resuming)
    train_once(model)
    equal(resumed(ids), model(ids))
    IncrementalManager(tf.train.Checkpoint(model=serving), tmp_path / "saves").restore()
    equal(serving(ids), model(ids))


def test_the_last_save_has_the_weights_that_fit_leaves(tmp_path):
    model, serving = click_model(ev.optimizers.Adam(0.1)), click_model()
    best = keras.callbacks.EarlyStopping("loss", mode="max", patience=9, restore_best_weights=True)
    fit(model, epochs=3, callbacks=[best, ev.callbacks.IncrementalCheckpoint(tmp_path)])
    IncrementalManager(tf.train.Checkpoint(model=serving), tmp_path).restore()
    equal(serving(click_data()[0]), model(click_data()[0]))
