"""Two replicas with batches of 32, against one with 64."""

import json
import os
import pickle
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import tensorflow as tf
from cluster_helpers import batches, small_model, state_of
from helpers import ROOT, close, run_python

import tf_embedvar as ev
from tf_embedvar.distribute import network


def test_mirrored_fit_equals_one_replica(tmp_path):
    run_python(
        """
        import keras, tensorflow as tf, tf_embedvar as ev
        (cpu,) = tf.config.list_physical_devices("CPU")
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        from cluster_helpers import batches, examples, small_model, state_of
        from helpers import close, tables_of
        from serving_models import served
        folder, inputs = sys.argv[1], examples(20)[0]

        def assert_close(ours, theirs):
            for pair in zip(*map(tf.nest.flatten, map(state_of, (ours, theirs))), strict=True):
                close(*pair)

        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        for make in [
            lambda: ev.optimizers.Adagrad(0.1),
            lambda: ev.optimizers.SGD(0.5, global_clipnorm=0.02),
            lambda: ev.optimizers.Split("sgd", ev.optimizers.Adam(0.01, clipnorm=0.01)),
            lambda: keras.optimizers.LossScaleOptimizer(ev.optimizers.Adagrad(0.1)),
        ]:
            with strategy.scope():
                mirrored = small_model(make(), admission=ev.CounterFilter(2))
            alone = small_model(make(), admission=ev.CounterFilter(2))
            for model in (mirrored, alone):
                model.fit(batches(64, count=256), shuffle=False, verbose=0)
            assert_close(mirrored, alone)
        close(mirrored.predict(inputs, verbose=0), alone(inputs))

        mirrored.save(folder + "/model.keras")
        assert_close(keras.saving.load_model(folder + "/model.keras"), mirrored)
        for export in (mirrored.export, lambda path: ev.serving.export(mirrored, path, True)):
            export(folder + "/export")
            close(served(folder + "/export")(inputs), alone(inputs))

        users = tables_of(mirrored)["users"]
        clock = users.stats()["clock"]
        mirrored.fit(batches(64, count=65), shuffle=False, verbose=0)  # a replica ends with no ids
        assert users.stats()["clock"] == clock + 2
        """,
        tmp_path,
    )


WORKER = """
    import pickle, random, keras, tensorflow as tf, tf_embedvar as ev
    from tf_embedvar.distribute import network
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    task, cluster = strategy.cluster_resolver.task_id, strategy.cluster_resolver.cluster_spec()
    network.confine_if_loopback(cluster.task_address("worker", task))
    from cluster_helpers import batches, small_model, state_of
    with strategy.scope():
        model = small_model(ev.optimizers.Adagrad(0.1, global_clipnorm=0.05))
        random.seed(task)
        unseeded = ev.EmbeddingVariable(8)

    @tf.function
    def step(batch):
        strategy.run(model.train_step, [batch])

    for batch in strategy.experimental_distribute_dataset(batches(64)):
        step(batch)
    pickle.dump((state_of(model), unseeded([1, 2]).numpy()), open(sys.argv[1], "wb"))
"""


@pytest.mark.cluster
def test_two_mirrored_workers_equal_one_process_and_each_other(tmp_path):
    cluster, workers = {"worker": network.free_addresses(2)}, []
    code = f"import sys; sys.path.append({str(ROOT / 'tests')!r})\n{textwrap.dedent(WORKER)}"
    try:
        for task in range(2):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": task}})
            command = [sys.executable, "-c", code, tmp_path / str(task)]
            workers.append(subprocess.Popen(command, env=os.environ | {"TF_CONFIG": config}))
        assert [worker.wait(180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (pickle.loads((tmp_path / name).read_bytes()) for name in "01")
    np.testing.assert_equal(first, second)
    alone = small_model(ev.optimizers.Adagrad(0.1, global_clipnorm=0.05))
    alone.fit(batches(64), shuffle=False, verbose=0)
    for pair in zip(*map(tf.nest.flatten, (first[0], state_of(alone))), strict=True):
        close(*pair)
