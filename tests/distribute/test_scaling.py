import os
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from cluster_helpers import (
    AtStep,
    assert_each_key_lives_once,
    batches,
    endless,
    keys_by_server,
    small_model,
    state_of,
)
from helpers import equal, tables_of

import tf_embedvar as ev
from tf_embedvar.distribute import Trainer, network
from tf_embedvar.distribute.cluster import wait_for
from tf_embedvar.table import resharding


def status_of(pid, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@pytest.mark.parametrize("admission", [ev.CounterFilter(3), ev.BloomFilter(4, 1000)])
def test_scaling_two_three_one_changes_no_bit_of_a_run(admission, connect, tmp_path):
    cluster = connect(2, 1, spares=1)

    def build():
        storage = ev.Storage(1500, tmp_path)
        return small_model(admission=admission, eviction=ev.StepsToLive(4, 3), storage=storage)

    trainer, local = Trainer(cluster, build), build()
    (first, second), third = trainer.ps, cluster.spares[0]

    def scale(*servers):
        trainer.scale(ps=servers)
        assert trainer.ps == list(servers)
        assert_each_key_lives_once(trainer.model)

    actions = {
        6: lambda: scale(first, second, third),
        12: lambda: scale(third),  # which takes the dense weights from both
        18: lambda: scale(first, third),  # which rejoins
        24: lambda: scale(second, third),  # a replacement
        28: lambda: scale(third, second),
    }
    callback = AtStep(actions)
    trainer.fit(endless, 2, 17, [callback], verbose=0)
    local.fit(endless(), epochs=1, steps_per_epoch=34, shuffle=False, verbose=0)
    np.testing.assert_equal(state_of(trainer.model), state_of(local))
    assert callback.reconnections == 5 and not callback.actions
    ours, theirs = (tables_of(model)["users"].stats() for model in (trainer.model, local))
    assert ours["ssd_rows"] > 0 and ours["evicted_keys"] == theirs["evicted_keys"] > 0


def test_only_reassigned_buckets_move_and_stale_graphs_fail(connect):
    cluster = connect(2, 1, spares=1)
    trainer = Trainer(cluster, small_model)
    users, ids = tables_of(trainer.model)["users"], np.arange(30_000)
    users.insert(ids, np.ones((len(ids), 4)))
    stale = tf.function(lambda: users.insert([1], np.zeros((1, 4))))
    stale.get_concrete_function()
    before = keys_by_server(users)
    trainer.scale(ps=trainer.ps + cluster.spares[:1])
    *kept, taken = keys_by_server(users)
    assert all(np.isin(now, then).all() for now, then in zip(kept, before, strict=True))
    assert 9500 < len(taken) < 10_500
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"new `tf\.function` after"):
        stale()
    equal(users.lookup(ids), 1)


def test_workers_come_and_go_from_another_thread_and_input_goes_on(connect):
    cluster = connect(1, 1, spares=2)
    trainer = Trainer(cluster, small_model)
    first, (second, third) = trainer.workers[0], cluster.spares[:2]
    pipelines = iter(range(10))

    def dataset_fn():  # each pipeline counts up from a number of its own
        ids = tf.data.Dataset.range(start := next(pipelines) * 10**6, start + 10**6).repeat()
        return ids.map(lambda x: ({"user": x, "items": tf.fill([3], x)}, [1.0])).batch(1)

    started, items = threading.Event(), tables_of(trainer.model)["items"]

    def change():
        try:
            started.wait()
            for workers in ([first, second, third], [third, first]):
                trainer.scale(workers=workers)
                steps = callback.steps
                while callback.steps < steps + 30:
                    threading.Event().wait(0.01)
        finally:
            trainer.model.stop_training = True

    with ThreadPoolExecutor(1) as thread:
        callback = AtStep({5: started.set})
        changing = thread.submit(change)
        trainer.fit(dataset_fn, 1, 10**6, [callback], verbose=0)
        changing.result()
    assert sorted(trainer.workers) == sorted([first, third])
    rows = items.snapshot()
    assert len(rows.keys) == callback.steps and (rows.frequencies == 3).all()
    read = [rows.keys[rows.keys // 10**6 == number] % 10**6 for number in range(3)]
    for own in read:
        assert len(own) > 0
        equal(own, np.arange(len(own)))


def test_bad_requests_are_refused_and_training_goes_on_unchanged(connect):
    cluster = connect(2, 1, spares=1)
    trainer, local = Trainer(cluster, small_model), small_model()
    servers, (nobody, stock) = trainer.ps, network.free_addresses(2)
    code = "import sys, tensorflow as tf; tf.distribute.Server({'ps': sys.argv[1:]}).join()"
    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        subprocess.Popen([sys.executable, "-c", code, stock]) as without_ops,
    ):
        requests = [
            ({}, "give `ps`"),
            ({"ps": []}, "whole new list"),
            ({"ps": servers[0]}, "whole new list"),
            ({"ps": ["no port"]}, "host:port"),
            ({"ps": ["unix:1"]}, "host:port"),
            ({"ps": [*servers, servers[0]]}, "listed twice"),
            ({"ps": [*servers, servers[0].replace("127.0.0.1", "localhost")]}, "same server"),
            ({"ps": trainer.workers}, "other job"),
            ({"ps": [*servers, nobody]}, "No TensorFlow server answers"),
            ({"ps": [f"127.0.0.1:{mute.getsockname()[1]}"]}, "No TensorFlow server answers"),
            ({"ps": [stock], "workers": cluster.spares[:1]}, "lacks the ops"),
            ({"workers": [stock]}, "lacks the ops"),
        ]

        def ask():
            for request, message in requests:
                with pytest.raises(ValueError, match=message):
                    trainer.scale(**request)

        try:
            assert wait_for([stock], 120)
            trainer.fit(batches, callbacks=[AtStep({7: ask})], verbose=0)
        finally:
            without_ops.kill()
    assert trainer.ps == servers and len(trainer.workers) == 1
    local.fit(batches(), shuffle=False, verbose=0)
    np.testing.assert_equal(state_of(trainer.model), state_of(local))


def test_killing_a_new_server_during_a_move_loses_nothing(connect, monkeypatch):
    cluster = connect(3, 1, spares=1)
    trainer, local = Trainer(cluster, small_model), small_model()
    servers, doomed = trainer.ps, cluster.spares[0]
    for model in (trainer.model, local):
        tables_of(model)["users"].insert(np.arange(1000, 9000), np.ones((8000, 4)))
    read_run, lock = resharding.stream.read_run, threading.Lock()
    runs = iter(range(100))

    def read_run_and_kill(*arguments):
        with lock:
            if next(runs) == 2:
                cluster.kill(doomed)
        return read_run(*arguments)

    def replace_two():
        with monkeypatch.context() as patch, pytest.raises(tf.errors.OpError):
            patch.setattr(resharding.stream, "read_run", read_run_and_kill)
            trainer.scale(ps=[servers[2], doomed])

    trainer.fit(batches, callbacks=[AtStep({7: replace_two})], verbose=0)
    local.fit(batches(), shuffle=False, verbose=0)
    assert trainer.ps == servers and doomed not in cluster.processes
    assert_each_key_lives_once(trainer.model)
    np.testing.assert_equal(state_of(trainer.model), state_of(local))


def test_ten_scalings_leak_no_rows_and_few_threads(connect):
    cluster = connect(2, 1, spares=1)
    trainer = Trainer(cluster, small_model)
    servers, users = trainer.ps + cluster.spares[:1], tables_of(trainer.model)["users"]
    users.insert(np.arange(1000, 1_001_000), np.ones((10**6, 4)))
    pids = [os.getpid(), *(cluster.processes[address].pid for address in servers)]
    measures = []

    def scale(count):
        trainer.scale(ps=servers[:count])
        memory = [status_of(pid, "VmRSS") / 1000 for pid in pids]
        measures.append((threading.active_count(), status_of(pids[0], "Threads"), *memory))

    actions = {4 * (n + 1): lambda n=n: scale(3 - n % 2) for n in range(14)}
    trainer.fit(endless, 1, 60, [AtStep(actions)], verbose=0)
    python_threads, threads, *megabytes = np.subtract(measures[-1], measures[3])
    print(python_threads, threads, megabytes)
    assert python_threads <= 2 and threads <= 10 * 12
    assert max(megabytes) < 80  # a copy of the table is 80 MB


@pytest.mark.large
def test_a_shard_over_two_gibibytes_moves_in_bounded_memory(connect):
    cluster = connect(1, 1, spares=1)

    def build():
        model = keras.Sequential([keras.Input((), dtype="int64"), ev.EmbeddingVariable(256)])
        model.compile(ev.optimizers.SGD(), "mse")
        return model

    trainer, count = Trainer(cluster, build), 2_400_000
    table = trainer.model.layers[0].table
    for ids in np.split(np.arange(count), 120):
        table.insert(ids, np.repeat(ids[:, None].astype(np.float32), 256, axis=1))
    pids = [os.getpid(), *(cluster.processes[x].pid for x in (*trainer.ps, cluster.spares[0]))]
    before = [status_of(pid, "VmRSS") for pid in pids]
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    trainer.scale(ps=cluster.spares[:1])
    here, source, target = (np.subtract([status_of(x, "VmHWM") for x in pids], before)) / 1000
    print(here, source, target)
    assert table.stats()["dram_bytes"] > 2**31
    assert max(here, source, target - table.stats()["bytes"] / 1e6) < 200
    equal(table.lookup(ids := np.arange(0, count, 1001))[:, -1], ids)
