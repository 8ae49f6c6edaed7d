import signal
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from cluster_helpers import (
    AtStep,
    assert_each_key_lives_once,
    batches,
    endless,
    small_model,
    state_of,
)
from helpers import close, equal, tables_of

import tf_embedvar as ev
from tf_embedvar.distribute import Trainer, WorkQueue
from tf_embedvar.table.resharding import Resharding


def reading(queue):
    """File n has the users 100 n to 100 n + 39, in batches of four."""

    def read(name):
        start = 100 * tf.strings.to_number(name, tf.int64)
        users = tf.data.Dataset.range(start, start + 40)
        return users.map(lambda x: ({"user": x, "items": tf.fill([3], x)}, [1.0])).batch(4)

    return lambda: queue.input_dataset().flat_map(read)


def all_users(files):
    return [100 * n + i for n in range(files) for i in range(40)]


def test_a_lost_workers_file_is_read_again_and_it_rejoins_when_restarted(connect):
    cluster = connect()
    trainer, queue = Trainer(cluster, small_model), WorkQueue(map(str, range(8)))
    victim = trainer.workers[0]
    callback = AtStep({15: lambda: cluster.kill(victim)})
    trainer.fit(reading(queue), callbacks=[callback], verbose=0)
    rows = tables_of(trainer.model)["items"].snapshot()
    equal(rows.keys, all_users(8))
    assert (rows.frequencies > 3).sum() <= 80 and 80 <= callback.steps <= 100
    assert len(trainer.workers) == 1 and callback.reconnections == 1

    def stop_once_it_is_back():
        trainer.model.stop_training = victim in trainer.workers

    actions = {step: stop_once_it_is_back for step in range(2, 5000)}
    callback = AtStep(actions | {1: lambda: cluster.restart(victim)})
    trainer.fit(endless, 1, 5000, [callback], verbose=0)
    assert victim in trainer.workers and callback.steps < 5000


def test_an_evaluation_that_loses_a_worker_counts_each_batch_once(connect):
    cluster = connect()
    trainer = Trainer(cluster, small_model)
    victims = trainer.workers[:1]

    class Killing(AtStep):
        def on_test_batch_end(self, batch, logs=None):
            if batch == 5 and victims:
                cluster.kill(victims.pop())

    def dataset_fn(context):
        return batches(16).shard(context.num_input_pipelines, context.input_pipeline_id)

    logs = trainer.evaluate(dataset_fn, callbacks=[Killing({})], verbose=0)
    assert len(trainer.workers) == 1
    close(logs["loss"], trainer.model.evaluate(batches(), verbose=0)[0], 1e-6)


def sharded_users(context):
    users = tf.data.Dataset.from_tensor_slices(np.array(all_users(6)))
    users = users.shard(context.num_input_pipelines, context.input_pipeline_id)
    return users.map(lambda x: ({"user": x, "items": tf.fill([3], x)}, [1.0])).batch(4)


@pytest.mark.parametrize(("comes_back", "by_queue"), [(False, True), (True, False)])
def test_a_lost_server_is_recovered_and_no_input_is_skipped(
    comes_back, by_queue, connect, tmp_path
):
    cluster, queue = connect(2, 1), WorkQueue(map(str, range(6)))
    trainer = Trainer(cluster, lambda: small_model(normalize=True), patience=1)
    victim = trainer.ps[0]
    saving = ev.callbacks.IncrementalCheckpoint(tmp_path, save_freq=12)
    fault = AtStep({33: lambda: (cluster.restart if comes_back else cluster.kill)(victim)})
    dataset_fn = reading(queue) if by_queue else sharded_users
    history = trainer.fit(dataset_fn, callbacks=[saving, fault], verbose=0).history
    assert (victim in trainer.ps) == comes_back and fault.reconnections == 1
    assert fault.steps > 60 and np.isfinite(history["loss"][0])
    rows = tables_of(trainer.model)["items"].snapshot()
    equal(rows.keys, all_users(6))
    assert (rows.frequencies > 3).sum() <= (80 if by_queue else 8)  # what was open at the save
    assert trainer.model.optimizer.learning_rate == np.float32(0.05)
    assert_each_key_lives_once(trainer.model)


def test_an_epoch_that_was_lost_with_its_save_is_trained_again(connect, tmp_path):
    cluster = connect(3, 1)
    trainer, local = Trainer(cluster, small_model, patience=1), small_model()
    victims = trainer.ps[:2]

    class Killing(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            if epoch == 1 and len(victims) == 2:
                cluster.kill(victims.pop())

        def on_reconnect(self):  # and a second one, while the first is being replaced
            if victims:
                cluster.kill(victims.pop())

    callbacks = [Killing(), ev.callbacks.IncrementalCheckpoint(tmp_path)]
    assert trainer.fit(batches, 3, callbacks=callbacks, verbose=0).epoch == [0, 1, 2]
    local.fit(batches(), epochs=3, shuffle=False, verbose=0)
    np.testing.assert_equal(state_of(trainer.model), state_of(local))
    assert len(trainer.ps) == 1


def test_each_example_of_a_pass_is_trained_though_workers_die_and_join(connect):
    cluster = connect(1, 3, spares=1)
    trainer = Trainer(cluster, small_model)
    first, second, third = trainer.workers
    actions = {
        10: lambda: trainer.scale(workers=[first, second, third, cluster.spares[0]]),
        20: lambda: cluster.kill(first),
    }
    between = keras.callbacks.LambdaCallback(on_epoch_end=lambda n, _: n or cluster.kill(second))
    trainer.fit(sharded_users, 2, callbacks=[AtStep(actions), between], verbose=0)
    rows = tables_of(trainer.model)["items"].snapshot()
    equal(rows.keys, all_users(6))
    assert rows.frequencies.min() == 2 * 3 and (rows.frequencies > 6).sum() <= 4  # one step twice


def test_a_server_that_stalls_or_a_worker_that_dies_during_a_move(connect, monkeypatch):
    cluster = connect(2, 2)
    trainer = Trainer(cluster, small_model)
    trainer.fit(endless, 1, 5, verbose=0)
    before, stalled = state_of(trainer.model), cluster.processes[trainer.ps[0]]
    stalled.send_signal(signal.SIGSTOP)
    threading.Timer(6, stalled.send_signal, [signal.SIGCONT]).start()  # longer than one probe
    trainer.evaluate(batches, verbose=0)

    copy = Resharding.copy
    monkeypatch.setattr(Resharding, "copy", lambda x: cluster.kill(trainer.workers[0]) or copy(x))
    trainer.scale(ps=trainer.ps[1:])
    np.testing.assert_equal(state_of(trainer.model), before)
    assert len(trainer.workers) == 1


def test_a_lost_server_without_a_checkpoint_is_an_error_and_never_an_empty_shard(connect, tmp_path):
    cluster = connect(2, 1)
    trainer = Trainer(cluster, small_model, patience=1)
    victim, users = trainer.ps[1], tables_of(trainer.model)["users"]
    ev.checkpoint.IncrementalManager(tf.train.Checkpoint(model=small_model()), tmp_path).save()
    of_another_run = ev.callbacks.IncrementalCheckpoint(tmp_path)
    for callbacks in ([of_another_run, AtStep({5: lambda: cluster.restart(victim)})], []):
        with pytest.raises(tf.errors.UnavailableError, match=f"{victim} was lost.*no checkpoint"):
            trainer.fit(endless, 1, 100, callbacks, verbose=0)
    with pytest.raises(tf.errors.OpError):
        users.lookup(np.arange(50))


def test_losing_every_worker_is_an_error(connect):
    cluster = connect(1, 1)
    trainer = Trainer(cluster, small_model, patience=1)
    with pytest.raises(tf.errors.UnavailableError, match="No worker is left"):
        trainer.fit(
            endless, 1, 100, [AtStep({5: lambda: cluster.kill(*trainer.workers)})], verbose=0
        )
    trainer.scale(workers=cluster.start())
    trainer.fit(endless, 1, 3, verbose=0)
