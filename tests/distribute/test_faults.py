import numpy as np
import pytest
import tensorflow as tf
from cluster_helpers import AtStep, assert_each_key_lives_once, batches, endless, small_model
from helpers import close, equal, tables_of

import tf_embedvar as ev
from tf_embedvar.distribute import Trainer, WorkQueue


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
    assert (rows.frequencies > 3).sum() <= 40 and 80 <= callback.steps <= 90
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


@pytest.mark.parametrize("comes_back", [False, True])
def test_a_lost_server_is_recovered_from_the_last_checkpoint(comes_back, connect, tmp_path):
    cluster, queue = connect(2, 1), WorkQueue(map(str, range(6)))
    trainer = Trainer(cluster, lambda: small_model(normalize=True), patience=1)
    victim = trainer.ps[0]
    checkpoint = tf.train.Checkpoint(model=trainer.model, queue=queue)
    saving = ev.callbacks.IncrementalCheckpoint(
        ev.checkpoint.IncrementalManager(checkpoint, tmp_path), save_freq=12
    )
    fault = AtStep({33: lambda: (cluster.restart if comes_back else cluster.kill)(victim)})
    history = trainer.fit(reading(queue), callbacks=[saving, fault], verbose=0).history
    assert (victim in trainer.ps) == comes_back and fault.reconnections == 1
    assert fault.steps > 60 and np.isfinite(history["loss"][0])
    rows = tables_of(trainer.model)["items"].snapshot()
    equal(rows.keys, all_users(6))
    assert (rows.frequencies > 3).sum() <= 40  # the file that was open at the save
    assert trainer.model.optimizer.learning_rate == np.float32(0.05)
    assert_each_key_lives_once(trainer.model)


def test_a_lost_server_without_a_checkpoint_is_an_error_and_never_an_empty_shard(connect):
    cluster = connect(2, 1)
    trainer = Trainer(cluster, small_model, patience=1)
    victim, users = trainer.ps[1], tables_of(trainer.model)["users"]
    for callbacks in ([AtStep({5: lambda: cluster.restart(victim)})], []):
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
