import gc
import shutil
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import click_data, click_model, close, equal, files_of, fit, one_table, run_python
from serving_models import (
    RANKER_INPUTS,
    RANKER_SIGNATURE,
    Ranker,
    as_arrays,
    assert_answers,
    served,
    train_on,
    varied_inputs,
    varied_model,
)

import tf_embedvar as ev
from tf_embedvar.serving import LiveModel


def manager_of(model, folder, **options):
    return ev.checkpoint.IncrementalManager(tf.train.Checkpoint(model=model), folder, **options)


def following(model, folder, **options):
    ev.serving.export(model, folder / "export", **options)
    return LiveModel(folder / "export", folder / "updates", poll_seconds=None)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_it_answers_as_the_trainer_after_each_save(tmp_path):
    model, optimizer = varied_model(), ev.optimizers.Adam(0.05)
    live, manager = following(model, tmp_path), manager_of(model, tmp_path / "updates")
    assert live.version == str(tmp_path / "export") and not live.refresh()
    for step, saves in enumerate(["f", "d", "ddd", "dfd", "d"]):
        for kind in saves:
            train_on(model, optimizer, varied_inputs(step))
            path = manager.save() if kind == "f" else manager.save_delta()
        assert live.refresh() and live.version == path and not live.refresh()
        inputs = varied_inputs(step + 1)
        expected = as_arrays(model(inputs))
        assert_answers(as_arrays(live(inputs)), expected)
        assert_answers(as_arrays(live.serving_default(**as_arrays(inputs))), expected)


@pytest.mark.parametrize("admission", [None, ev.CounterFilter(2, 0.5), ev.BloomFilter(2, 100)])
@pytest.mark.parametrize("on_ssd", [False, True])
def test_random_histories_of_training_eviction_and_removal(admission, on_ssd, tmp_path):
    rng = np.random.default_rng(1)
    storage = ev.Storage(300, tmp_path / "ssd") if on_ssd else None
    options = {"admission": admission, "eviction": ev.StepsToLive(3, every=2), "storage": storage}
    model, table = one_table(3, **options)
    with ev.storage_scope(storage):
        live = following(model, tmp_path)
    manager, optimizer = manager_of(model, tmp_path / "updates"), ev.optimizers.Adagrad(0.5)
    for step in range(25):
        train_on(model, optimizer, rng.integers(0, 60, 30))
        table.remove(rng.integers(0, 60, 3))
        if step == 12:
            table.clear()
        manager.save() if step % 10 == 0 else manager.save_delta()
        if rng.random() < 0.6:
            assert live.refresh()
            equal(live(np.arange(70)), model(np.arange(70)))


@pytest.mark.parametrize("quantize", ["float16", "int8"])
def test_updates_are_quantized_as_the_export_was(quantize, tmp_path):
    model, table = one_table(9)
    live, manager = (
        following(model, tmp_path, quantize=quantize),
        manager_of(model, tmp_path / "updates"),
    )
    for seed in range(2):
        table.insert(np.arange(500) + 250 * seed, np.random.default_rng(seed).normal(size=(500, 9)))
        manager.save_delta()
        live.refresh()
    ev.serving.export(model, tmp_path / "later", quantize=quantize)
    equal(live(np.arange(800)), served(tmp_path / "later")(np.arange(800)))


def test_a_keras_export_follows_a_plain_manager_of_a_model_with_other_numbers(tmp_path):
    click_model().export(tmp_path / "export", verbose=False)
    model = click_model(ev.optimizers.Adam(0.1))  # its unnamed layers have other names
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(net=model), tmp_path / "updates", 1)
    inputs = click_data(1)[0]
    with LiveModel(tmp_path / "export", tmp_path / "updates", poll_seconds=0.01) as live:
        for seed in range(2):
            fit(model, seed)
            path = manager.save()
            wait_until(lambda path=path: live.version == path)
            close(live.serve(inputs), model(inputs), 1e-6)


def test_a_subclassed_model_with_a_stock_lookup_table(tmp_path):
    model = Ranker()
    model.compile(ev.optimizers.SGD(0.5))
    model(RANKER_INPUTS)
    live = following(model, tmp_path, input_signature=[RANKER_SIGNATURE])
    manager = manager_of(model, tmp_path / "updates")
    manager.save()  # with the list of tables, which Keras hides until the optimizer is built
    assert live.refresh()
    train_on(model, model.optimizer, RANKER_INPUTS)
    manager.save()
    assert live.refresh() and not live.errors
    close(live(RANKER_INPUTS), model(RANKER_INPUTS), 1e-6)


def test_other_state_than_weights_and_tables_comes_from_the_export(tmp_path):
    root = tf.Module()
    root.layer = ev.EmbeddingVariable(2)
    root.aliases = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
    root.aliases.insert(["a"], tf.constant([5], tf.int64))
    root.layer.table.insert([5], [[1.0, 2.0]])
    serve = tf.function(
        lambda names: root.layer(root.aliases.lookup(names)),
        input_signature=[tf.TensorSpec([None], tf.string)],
    )
    tf.saved_model.save(root, tmp_path, signatures=serve)
    equal(LiveModel(tmp_path)(names=["a"])["output_0"], [[1, 2]])


def test_eight_threads_see_whole_versions(tmp_path):
    """In version v every row is v, or is removed and reads 0. So is the bias."""
    ids, count = keras.Input((), dtype="int64"), 30_000
    layers = [ev.EmbeddingVariable(4, embeddings_initializer="zeros") for _ in range(2)]
    dense = keras.layers.Dense(1, kernel_initializer="zeros")
    vectors = [layer(ids) for layer in layers]
    model = keras.Model(ids, [*vectors, dense(vectors[0])])
    live, manager = following(model, tmp_path), manager_of(model, tmp_path / "updates")
    keys, done = np.arange(count), threading.Event()

    def ask(seed):
        rng, seen = np.random.default_rng(seed), set()
        while not done.is_set():
            asked = rng.integers(0, count, 64)
            (first, second, bias), path = live.with_version(asked)
            version = 0 if path.endswith("export") else int(path[-8:])
            expected = np.where(asked % 5 == version % 5, 0, version)[:, None] * np.ones(4)
            equal([first, second], [expected, expected])
            equal(bias, version)
            seen.add(version)
        return seen

    with ThreadPoolExecutor(8) as threads:
        requests = [threads.submit(ask, seed) for seed in range(8)]
        try:
            for version in range(1, 9):
                for layer in layers:
                    layer.table.insert(keys, np.full((count, 4), version))
                    layer.table.remove(keys[version % 5 :: 5])
                dense.bias.assign([version])
                manager.save() if version % 4 == 1 else manager.save_delta()
                assert live.refresh()
        finally:
            done.set()
        assert len(set().union(*(request.result() for request in requests))) > 5


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGES = {
    "flipped": flip,
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "missing": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("kind", ["save", "save_delta"])
def test_a_damaged_update_is_reported_and_skipped_until_it_is_whole(damage, kind, tmp_path, caplog):
    model, inputs = click_model(ev.optimizers.SGD(0.1)), click_data(1)[0]
    live, manager = following(model, tmp_path), manager_of(model, tmp_path / "updates")
    fit(model)
    manager.save()
    for number in range(3):  # the tables' shard, the dense weights' and the index
        fit(model, 1)
        good, expected = manager.save_delta(), model(inputs)
        fit(model, 2)
        bad = getattr(manager, kind)()
        last = manager.save_delta()
        file = files_of(bad)[number]
        sound = file.read_bytes()
        if (damage, number) == ("flipped", 1):
            file = files_of(bad := last)[number]  # only the last one's dense weights are read
            sound, good, expected = file.read_bytes(), manager.checkpoints[-2], model(inputs)
            file.write_bytes(bytes(byte ^ 1 for byte in sound))
        else:
            DAMAGES[damage](file)

        assert live.refresh() and live.version == good and not live.refresh()
        close(live(inputs), expected, 1e-6)
        assert list(live.errors) == [bad] and Path(bad).name in live.errors[bad]
        assert caplog.text.count(f"Skipped {bad}") == 1

        file.write_bytes(sound)
        wait_until(live.refresh)
        assert live.version == last and not live.errors
        close(live(inputs), model(inputs), 1e-6)


def test_a_folder_that_is_damaged_wiped_or_of_another_model(tmp_path):
    model, table = one_table()
    live, folder = following(model, tmp_path), tmp_path / "updates"
    table.insert([1], np.ones((1, 8)))
    first = manager_of(model, folder).save()
    live.refresh()
    flip(folder / "tf_embedvar.manifest")
    assert not live.refresh() and "damaged" in live.errors[str(folder)]

    shutil.rmtree(folder)
    assert not live.refresh() and not live.errors and live.version == first
    table.insert([1], np.full((1, 8), 2))
    assert manager_of(model, folder).save() == first and live.refresh()
    equal(live([1]), 2)

    other = manager_of(one_table(9)[0], folder).save()
    assert not live.refresh() and "'table'" in live.errors[other]
    equal(live([1]), 2)
    with pytest.raises(ValueError, match="nothing that is plainly the export's 'table'"):
        LiveModel(tmp_path / "export", folder)


def test_names_that_collide_are_refused_rather_than_guessed(tmp_path):
    ids = keras.Input((), dtype="int64")
    model = keras.Model(ids, [one_table()[0](ids), one_table()[0](ids)])
    live = following(model, tmp_path)
    equal(live([3]), model(np.array([3])))
    manager_of(model, tmp_path / "updates").save()
    assert not live.refresh() and "names that differ" in str(live.errors)


def tower(names):
    ids = keras.Input((), dtype="int64")
    return keras.Model(ids, [ev.EmbeddingVariable(2, name=name)(ids) for name in names])


@pytest.mark.parametrize(
    ("exported", "saved", "fits"),
    [
        (["cat_1", "cat_2"], ["cat_2", "cat_3"], False),
        (["cat_2"], ["cat_1", "cat_2"], True),
        (["embedding_variable_1"], ["embedding_variable_1", "embedding_variable_2"], False),
        (["embedding_variable", "embedding_variable_1"], [None, None], True),
        (["embedding_variable", "embedding_variable_2"], [None, None], False),
    ],
)
def test_only_keras_own_numbers_may_differ_and_only_beyond_doubt(exported, saved, fits, tmp_path):
    live, model = following(tower(exported), tmp_path), tower(saved)
    manager_of(model, tmp_path / "updates").save()
    assert live.refresh() == fits
    if fits:
        equal(tf.nest.flatten(live([1]))[-1], model(np.array([1]))[-1])


def test_an_archives_endpoint_with_default_arguments(tmp_path):
    model, archive = one_table()[0], keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("predict", model.call, [tf.TensorSpec([None], tf.int64)])
    archive.write_out(tmp_path, verbose=False)
    equal(LiveModel(tmp_path).predict([4, 5]), model(np.array([4, 5])))


def test_a_checkpoint_that_is_damaged_after_it_was_applied_goes_on_serving(tmp_path):
    model, table = one_table()
    live = following(model, tmp_path)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(model), tmp_path / "updates", 2)
    for value in (1, 2):
        table.insert([1], np.full((1, 8), value))
        path = manager.save()
    assert live.refresh()
    Path(f"{path}.index").write_bytes(b"")
    assert not live.refresh() and live.version == path
    equal(live([1]), 2)


def test_bad_requests_and_bad_exports(tmp_path):
    model, inputs = click_model(), click_data()[0]
    live = following(model, tmp_path)
    for bad in (
        [*inputs.values()],
        {"user": inputs["user"]},
        inputs | {"history": inputs["item"]},
        inputs | {"user": np.ones(48)},
        inputs | {"user": pd.Series(np.ones(48))},
        inputs | {"user": tf.ones(48)},
        inputs | {"history": tf.ragged.constant([["a"]])},
    ):
        with pytest.raises((TypeError, ValueError, tf.errors.InvalidArgumentError)):
            live(bad)
    plain = {"user": [1], "item": np.array(["a"]), "history": [["a", "b", ""]]}
    equal(live(plain), model(live_inputs(plain)))
    live.close()
    with pytest.raises(ValueError, match="closed"):
        live(inputs)

    with pytest.raises(FileNotFoundError, match="nowhere"):
        LiveModel(tmp_path / "nowhere")
    data = next((tmp_path / "export").glob("variables/*.data*"))
    data.write_bytes(data.read_bytes().replace(b"users", b"usert"))
    with pytest.raises(tf.errors.DataLossError, match="export"):
        LiveModel(tmp_path / "export")
    ev.serving.export(model, tmp_path / "portable", portable=True)
    close(LiveModel(tmp_path / "portable")(inputs), model(inputs), 1e-6)
    with pytest.raises(ValueError, match="portable=False"):
        LiveModel(tmp_path / "portable", tmp_path)


def live_inputs(plain):
    return {n: tf.constant(x, tf.int64 if n == "user" else tf.string) for n, x in plain.items()}


def test_a_model_that_is_dropped_stops_following(tmp_path):
    ev.serving.export(one_table()[0], tmp_path)
    before = threading.active_count()
    live = weakref.ref(LiveModel(tmp_path, tmp_path / "updates", poll_seconds=0.001))
    wait_until(lambda: gc.collect() >= 0 and live() is None and threading.active_count() <= before)


def test_memory_stays_within_the_budget_and_levels_off(tmp_path):
    run_python(
        """
        import tensorflow as tf, tf_embedvar as ev
        from helpers import filled
        model = filled(1_000_000, 64)
        ev.serving.export(model, sys.argv[1] + "/large")
        model = filled(100_000, 64)
        ev.serving.export(model, sys.argv[1] + "/small")
        """,
        tmp_path,
    )
    code = """
        import os, threading, numpy as np, tensorflow as tf, tf_embedvar as ev
        from helpers import filled, peak_beyond, resident_bytes
        os.chdir(sys.argv[1])
        model, ids = filled(100_000, 64), np.arange(0, 100_000, 997)
        manager = ev.checkpoint.IncrementalManager(tf.train.Checkpoint(model), "updates", 1)

        def growth(work, times):
            for _ in range(times // 3):
                work()
            before = resident_bytes()
            for _ in range(times):
                work()
            print(resident_bytes() - before)

        def reload():
            with ev.serving.LiveModel("small") as live:
                assert (live(ids)[:, 0] == ids).numpy().all()

        def serve_from_ssd():
            with ev.storage_scope(ev.Storage(8 << 20, "ssd")):
                live = ev.serving.LiveModel("large")
            with live:
                assert (live(ids * 10)[:, 0] == ids * 10).numpy().all()

        def in_a_new_thread():
            thread = threading.Thread(target=live, args=[ids])
            thread.start()
            thread.join()

        reload()
        print(peak_beyond(serve_from_ssd))
        growth(reload, 20)
        live = ev.serving.LiveModel("small", "updates", poll_seconds=None)
        growth(lambda: (manager.save(), live.refresh(), manager.save_delta(), live.refresh()), 20)
        growth(in_a_new_thread, 6000)
    """
    on_ssd, reloads, updates, threads = map(int, run_python(code, tmp_path).split())
    print(on_ssd, reloads, updates, threads)
    assert on_ssd < 100e6  # of 256 MB
    assert max(reloads, updates) < 26e6  # one table
    assert threads < 2e6


def test_recurrent_layers_with_dropout_follow_a_twin(tmp_path):
    def build():
        recurrent = keras.layers.Bidirectional(keras.layers.LSTM(2, dropout=0.1))
        layers = [ev.EmbeddingVariable(4), recurrent, keras.layers.Dense(1)]
        return keras.Sequential([keras.Input([2], dtype="int64"), *layers])

    ids, live, model = np.arange(8).reshape(4, 2), following(build(), tmp_path), build()
    model.compile(ev.optimizers.SGD(0.5), "mse")
    model.train_on_batch(ids, np.ones(4))
    manager_of(model, tmp_path / "updates").save()
    assert live.refresh()
    close(live(ids), model(ids), 1e-6)


class Deep(keras.Model):
    def __init__(self):
        super().__init__()
        self.tables = [ev.EmbeddingVariable(4), ev.EmbeddingVariable(4)]
        self.hidden = [keras.layers.Dense(4, "tanh") for _ in range(3)]

    def call(self, ids):
        vectors = self.tables[0](ids) + 2 * self.tables[1](ids)
        for layer in self.hidden:
            vectors = layer(vectors)
        return vectors


def test_a_subclassed_model_whose_layers_have_one_shape_follows_a_twin(tmp_path):
    ids, exported, model = np.arange(8), Deep(), Deep()
    exported(ids), model(ids)
    live = following(exported, tmp_path)
    model.compile(ev.optimizers.Adam(0.1), "mse")
    model.train_on_batch(ids, np.ones((8, 4)))
    manager_of(model, tmp_path / "updates").save()
    assert live.refresh(), live.errors
    close(live(ids), model(ids), 1e-6)
