import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from cluster_helpers import assert_each_key_lives_once, batches, examples, small_model, state_of
from helpers import assert_same_rows, close, equal, files_of, tables_of, train

import tf_embedvar as ev
from tf_embedvar.distribute import Trainer


def manager_of(model, folder):
    return ev.checkpoint.IncrementalManager(tf.train.Checkpoint(model=model), folder)


@pytest.mark.parametrize("admission", [ev.CounterFilter(2), ev.BloomFilter(3, 1000)])
def test_two_servers_chain_restores_on_three_on_one_and_here(admission, connect, tmp_path):
    cluster = connect(2, 1, spares=1)
    options = {"admission": admission, "eviction": ev.StepsToLive(6, every=3)}
    trainer = Trainer(cluster, lambda: small_model(**options))
    manager = manager_of(trainer.model, tmp_path)
    manager.save()  # before there are slots
    for seed in range(2):
        trainer.fit(lambda seed=seed: batches(seed=seed, count=320), verbose=0)
        path = manager.save_delta()
    expected = state_of(trainer.model)
    assert len(files_of(path)) >= 5  # an index, and tables and weights from each server

    local = small_model(**options)
    local.optimizer.build(local.trainable_weights)
    manager_of(local, tmp_path).restore()
    np.testing.assert_equal(state_of(local), expected)
    assert ev.checkpoint.list_tables(path) == ["items", "users"]
    assert sum(len(x.keys) for x in ev.checkpoint.read_rows(path, "users")) > 0

    from_here = tf.train.Checkpoint(model=local).write(str(tmp_path / "here"))
    for servers, source in ((trainer.ps + cluster.spares[:1], path), (trainer.ps[1:], from_here)):
        trainer.scale(ps=servers)
        for table in tables_of(trainer.model).values():
            table.insert([12345], np.ones((1, table.width)))
        tf.train.Checkpoint(model=trainer.model).read(source).assert_consumed()
        np.testing.assert_equal(state_of(trainer.model), expected)
        assert_each_key_lives_once(trainer.model)


def test_deltas_go_on_across_a_scaling_and_reach_a_live_model(connect, tmp_path):
    cluster = connect(2, 1, spares=1)
    trainer, inputs = Trainer(cluster, small_model), examples(50, seed=9)[0]
    manager = manager_of(trainer.model, tmp_path / "run")
    ev.serving.export(trainer.model, tmp_path / "export")
    live = ev.serving.LiveModel(tmp_path / "export", tmp_path / "run", poll_seconds=None)
    for seed in range(4):
        if seed == 2:
            trainer.scale(ps=trainer.ps + cluster.spares[:1])
        trainer.fit(lambda seed=seed: batches(seed=seed, count=64), verbose=0)
        path = manager.save_delta()
        assert live.refresh(), live.errors
        close(live(inputs), trainer.model(inputs), 1e-6)
    assert "delta" in path
    local = small_model()
    ev.checkpoint.warm_start(local.layers[2].layers[0], path)
    assert_same_rows(tables_of(local)["users"], tables_of(trainer.model)["users"])


def test_a_delta_overrides_its_base_on_four_shards_with_rows_on_ssd(connect, tmp_path):
    strategy = tf.distribute.ParameterServerStrategy(connect(4, 1))
    with strategy.scope(), ev.storage_scope(ev.Storage(20_000, tmp_path / "ssd")):
        layer, twin = ev.EmbeddingVariable(64), ev.EmbeddingVariable(64)
    keys = np.arange(100_000)
    layer.table.insert(keys, np.ones((len(keys), 64)))
    manager = manager_of(layer, tmp_path / "run")
    full = manager.save()
    assert any(".SEGMENTS" in name for name, _ in tf.train.list_variables(full))
    layer.table.insert([7], np.full((1, 64), 0.6))
    delta = manager.save_delta()
    assert sum(x.stat().st_size for x in files_of(delta)) < 20_000
    for target in (twin, ev.EmbeddingVariable(64)):
        manager_of(target, tmp_path / "run").restore()
        equal(target.table.lookup(keys)[:, 0], np.where(keys == 7, np.float32(0.6), 1))

    shard = max(files_of(full), key=lambda x: x.stat().st_size)
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(tf.errors.DataLossError, match=shard.name):
        tf.train.Checkpoint(model=twin).read(delta)


def test_a_prime_capacity_on_two_shards_restored_on_three(connect, tmp_path):
    cluster, path = connect(2, 1, spares=1), str(tmp_path / "ckpt")

    def build():
        model = keras.Sequential([keras.Input((), dtype="int64")])
        model.add(ev.EmbeddingVariable(2, eviction=ev.Capacity(31)))
        model.compile(ev.optimizers.SGD(), "mse")
        return model

    trainer = Trainer(cluster, build)
    layer = trainer.model.layers[0]
    train(layer, ev.optimizers.SGD(), np.arange(500))
    before = layer.table.snapshot()
    assert len(before.keys) == 31
    tf.train.Checkpoint(layer).write(path)
    trainer.scale(ps=trainer.ps + cluster.spares[:1])
    tf.train.Checkpoint(layer).read(path)
    assert_same_rows(layer.table, before)
    train(layer, ev.optimizers.SGD(), np.arange(500, 1000))
    assert layer.table.size() == 31


def test_a_folder_that_the_servers_do_not_share_is_refused(connect, tmp_path, monkeypatch):
    trainer = Trainer(connect(2, 1), small_model)
    monkeypatch.chdir(tmp_path)  # to the servers, the relative path names another folder
    with pytest.raises(ValueError, match=r"does not see the folder 'unshared'"):
        tf.train.Checkpoint(model=trainer.model).write("unshared/ckpt")
    assert not any(files for _, _, files in os.walk(tmp_path))
    monkeypatch.undo()
    assert not os.path.exists("unshared")
