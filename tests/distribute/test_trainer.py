import click_logs
import click_model
import keras
import numpy as np
import pytest
import tensorflow as tf
from cluster_helpers import (
    AtStep,
    assert_each_key_lives_once,
    batches,
    endless,
    examples,
    small_model,
    state_of,
)
from helpers import close, equal, tables_of
from sklearn.metrics import roc_auc_score

import tf_embedvar as ev
from tf_embedvar.distribute import Trainer, WorkQueue


def sharded(context):
    return batches(48).shard(context.num_input_pipelines, context.input_pipeline_id)


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda: ev.optimizers.Adam(0.05, global_clipnorm=0.1),
        lambda: ev.optimizers.Split("sgd", ev.optimizers.Ftrl(0.5)),
    ],
)
def test_one_worker_equals_one_process_bit_for_bit(make_optimizer, connect):
    def build():
        return small_model(make_optimizer(), admission=ev.CounterFilter(2))

    trainer, local = Trainer(connect(2, 1), build), build()
    ours = trainer.fit(batches, 2, verbose=0).history
    theirs = local.fit(batches(), epochs=2, shuffle=False, verbose=0).history
    np.testing.assert_equal(state_of(trainer.model), state_of(local))
    for name, values in theirs.items():
        close(ours[name], values)


def test_two_workers_count_every_step_and_example(connect, capsys):
    trainer = Trainer(connect(), lambda: small_model(normalize=True))
    ended = []
    callbacks = [
        keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: ended.append(batch)),
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.05 / (epoch + 1)),
    ]
    history = trainer.fit(endless, 2, 50, callbacks, validation_data=sharded).history
    assert "50/50" in capsys.readouterr().out and ended == [*range(50)] * 2
    assert history["loss"][1] < history["loss"][0] / 2 and 0.9 < history["accuracy"][1] <= 1
    model = trainer.model
    assert model.optimizer.iterations == 100 and model.optimizer.learning_rate == np.float32(0.025)
    assert tables_of(model)["items"].snapshot().frequencies.sum() == 100 * 32 * 3
    assert np.abs(model.layers[3].moving_variance - 1).min() > 0.1
    assert_each_key_lives_once(model)

    here = model.evaluate(batches(), verbose=0, return_dict=True)
    there = trainer.evaluate(sharded, verbose=0)
    for name in here:
        close([there[name], history[f"val_{name}"][1]], here[name])


def test_criteo_quality_matches_one_process(connect, data_folder):
    log, held_out = click_logs.read_criteo(data_folder / "criteo_sample.tsv", 10**6).split()
    cluster = connect()

    def build():
        keras.utils.set_random_seed(0)
        return click_model.make_model()

    def dataset_fn(context):
        return click_model.batches(log).shard(2, context.input_pipeline_id)

    trainer, local = Trainer(cluster, build), build()
    trainer.fit(dataset_fn, verbose=0)
    local.fit(click_model.batches(log), shuffle=False, verbose=0)
    inputs = {
        "counts": tf.constant(held_out.counts),
        "categories": tf.constant(held_out.categories),
    }
    ours, theirs = (roc_auc_score(held_out.labels, x(inputs)) for x in (trainer.model, local))
    print(f"AUC {ours:.4f}, and {theirs:.4f} in one process")
    assert abs(ours - theirs) <= 0.005 and ours > 0.74


def test_stopping_early_restores_the_best_tables(connect):
    trainer, sizes = Trainer(connect(), small_model), []
    users = tables_of(trainer.model)["users"]
    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: sizes.append(users.size())),
        keras.callbacks.EarlyStopping("loss", mode="max", restore_best_weights=True),
    ]
    history = trainer.fit(lambda: batches(keys=2000).repeat(), 50, 4, callbacks, verbose=0)
    best = np.argmax(history.history["loss"])
    assert len(sizes) < 50 and users.size() == sizes[best] < sizes[-1]


def test_a_subclassed_model_with_losses_constraints_and_lookups_survives_scaling(connect):
    class Ranker(keras.Model):
        def __init__(self):
            super().__init__()
            self.vocabulary = keras.layers.IntegerLookup(vocabulary=[1, 2], output_mode="one_hot")
            self.head = keras.layers.Dense(1, kernel_constraint="non_neg", kernel_regularizer="l2")

        def build(self, _):
            self.users = ev.EmbeddingVariable(4, name="users")

        @tf.function
        def embed(self, ids):
            return self.users(ids)

        def call(self, inputs):
            self.add_loss(tf.constant(100.0))
            known = tf.cast(self.vocabulary(inputs["user"]), tf.float32)
            return self.head(tf.concat([self.embed(inputs["user"]), known], 1))

        def train_step(self, data):
            return super().train_step(data) | {"examples": tf.size(data[1])}

    def build():
        model = Ranker()
        model.compile(ev.optimizers.SGD(0.1), "mse")
        return model

    trainer = Trainer(connect(), build)
    scaling = AtStep({5: lambda: trainer.scale(ps=trainer.ps[1:])})
    history = trainer.fit(endless, 1, 20, [scaling], verbose=0).history
    assert 100 < history["loss"][0] < 101 and history["examples"] == [32]
    assert trainer.model.users.table.snapshot().frequencies.sum() == 20 * 32
    assert np.min(trainer.model.head.kernel) >= 0


def test_the_end_of_the_data_an_empty_batch_and_an_error_differ(connect):
    trainer = Trainer(connect(), lambda: small_model(ev.optimizers.SGD()))
    users = tables_of(trainer.model)["users"]

    def only_one_has_ids(context):
        inputs, labels = examples(64)
        inputs["items"] *= context.input_pipeline_id  # 0 is padding
        return tf.data.Dataset.from_tensor_slices((inputs, labels)).batch(32)

    with pytest.warns(UserWarning, match="ran out of data"):
        assert len(trainer.fit(only_one_has_ids, 3, 3, verbose=0).epoch) == 2
    assert users.stats()["clock"] == 4

    def failing():
        return batches().map(lambda x, y: (x, tf.debugging.check_numerics(y / 0, "bad label")))

    with pytest.raises(tf.errors.InvalidArgumentError, match="bad label"):
        trainer.fit(failing, verbose=0)
    with pytest.raises(ValueError, match="for ever"):
        trainer.fit(endless, verbose=0)
    with pytest.raises(TypeError, match="pass a function"):
        trainer.fit(batches(), verbose=0)
    with pytest.raises(ValueError, match="empty"):
        trainer.evaluate(lambda: batches().take(0), verbose=0)
    trainer.fit(endless, 1, 3, verbose=0)
    assert users.stats()["clock"] == 7


def test_workers_share_a_queue_and_read_each_file_once(connect, tmp_path):
    for number in range(7):
        lines = "".join(f"{100 * number + i}\n" for i in range(8 * number))  # the first is empty
        (tmp_path / f"{number}.txt").write_text(lines)
    queue = WorkQueue([f"{n}.txt" for n in range(7)], num_epochs=2, prefix=f"{tmp_path}/")

    def dataset_fn():
        def example(line):
            user = tf.strings.to_number(line, tf.int64)
            return {"user": user, "items": tf.fill([3], user)}, [1.0]

        return queue.input_dataset().flat_map(tf.data.TextLineDataset).map(example).batch(8)

    trainer = Trainer(connect(), small_model)
    trainer.fit(dataset_fn, verbose=0)
    rows = tables_of(trainer.model)["items"].snapshot()
    equal(rows.keys, [100 * n + i for n in range(7) for i in range(8 * n)])
    equal(rows.frequencies, 2 * 3)

    queue = WorkQueue([tmp_path / "3.txt", tmp_path / "4.txt"])
    close(*(trainer.evaluate(dataset_fn, verbose=0)["loss"] for _ in range(2)))

    queue = WorkQueue([tmp_path / "missing.txt"])
    with pytest.raises(tf.errors.NotFoundError, match=r"missing\.txt"):
        trainer.fit(dataset_fn, verbose=0)
    assert queue.take().numpy().endswith(b"missing.txt")  # it was not finished


def test_bad_arguments(connect):
    cluster = connect()
    with pytest.raises(TypeError, match="function that makes the model"):
        Trainer(cluster, small_model())
    with pytest.raises(ValueError, match="compiled"):
        Trainer(cluster, lambda: keras.Sequential([keras.layers.Dense(1)]))
    trainer = Trainer(cluster, lambda: small_model("adam"))
    with pytest.raises(ValueError, match="stock optimizer"):
        trainer.fit(endless, 1, 1, verbose=0)
    with pytest.raises(ValueError, match="num_ps"), ev.distribute.local_cluster(0, 1):
        pass


class Clicks(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="clicks")
        self.total = self.add_variable((), "zeros")

    def update_state(self, labels, predictions, sample_weight=None):
        self.total.assign_add(tf.reduce_sum(tf.cast(labels, tf.float32)))

    def result(self):
        return self.total


def test_validation_is_checked_first_and_a_metric_may_give_its_variable(connect):
    def build():
        model = small_model()
        model.compile(ev.optimizers.SGD(), "mse", metrics=[Clicks()])
        return model

    trainer = Trainer(connect(1, 1), build)
    with pytest.raises(TypeError, match="validation_data of type tuple"):
        trainer.fit(batches, validation_data=([1], [0]))
    assert trainer.model.optimizer.iterations == 0
    history = trainer.fit(batches, verbose=0).history
    assert history["clicks"] == [sum(np.sum(labels) for _, labels in batches())]
