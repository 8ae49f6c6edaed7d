"""Steps, traffic and scaling on parameter servers, all as processes on this machine."""

import argparse
import contextlib
import dataclasses
import statistics
import time

import keras
import numpy as np
import run_ours
import tensorflow as tf
import workloads
from counting_proxy import CountingProxy

import tf_embedvar as ev
from tf_embedvar.distribute import membership

STEPS = 40


def make_step(work: workloads.Workload, strategy, is_ours: bool):
    """The stock tables have a perfect vocabulary for free, and TensorFlow's sparse Adagrad."""
    ranks = np.array(workloads.batches(work)).transpose(0, 2, 1)  # [step, example, table]
    with strategy.scope():
        if is_ours:
            step, ids = (
                run_ours.make_step(work, run_ours.make_layers(work), "stacked"),
                workloads.keys_of(ranks),
            )
        else:
            step, ids = make_stock_step(work), ranks

    def make_dataset():
        return tf.data.Dataset.from_tensor_slices(ids).repeat()

    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    batches = iter(coordinator.create_per_worker_dataset(make_dataset))

    @tf.function
    def scheduled(batches):
        strategy.run(lambda ids: step.python_function(ids) is None, [next(batches)])

    def run(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            coordinator.schedule(scheduled, [batches])
        coordinator.join()
        return (time.perf_counter() - start) / steps * 1e3

    run(workloads.WARMUP_STEPS)
    return run


def make_stock_step(work: workloads.Workload):
    layers = [keras.layers.Embedding(rows, work.dim) for rows in work.rows]
    sums = []
    for layer in layers:
        layer.build()
        with tf.distribute.get_strategy().extended.colocate_vars_with(layer.embeddings.value):
            sums.append(tf.Variable(tf.fill(layer.embeddings.shape, 0.1)))
    upstream = tf.random.normal([work.batch, work.dim * len(layers)])

    def train(ids):
        tables = [layer.embeddings.value for layer in layers]
        with tf.GradientTape() as tape:
            columns = zip(tables, tf.unstack(ids, axis=1), strict=True)
            vectors = tf.concat([tf.nn.embedding_lookup(*column) for column in columns], axis=1)
        for table, total, gradient in zip(
            tables, sums, tape.gradient(vectors, tables, upstream), strict=True
        ):
            rows, places = tf.unique(gradient.indices)
            summed = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(rows))
            with tf.device(table.device):
                tf.raw_ops.ResourceSparseApplyAdagradV2(
                    var=table.handle,
                    accum=total.handle,
                    lr=0.01,
                    epsilon=1e-7,
                    grad=summed,
                    indices=rows,
                )

    return tf.function(train)


def report_steps(criteo: workloads.Workload) -> None:
    print("\n| Batch | Stock, ms | Ours, ms | Ratio |\n|---|--:|--:|--:|")
    with ev.distribute.local_cluster(2, 1) as cluster:
        strategy = tf.distribute.ParameterServerStrategy(cluster)
        for batch in (4096, 512):
            work = dataclasses.replace(criteo, batch=batch)
            runs = [make_step(work, strategy, is_ours) for is_ours in (False, True)]
            rounds = [[run(STEPS) for run in runs] for _ in range(5)]
            stock, ours = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {batch:,} | {stock:.1f} | {ours:.1f} | {stock / ours:.1f} |", flush=True)


def report_traffic(criteo: workloads.Workload) -> None:
    print(
        "\n| Servers | Stock, calls | Ours, calls | Stock, MB | Ours, MB |\n|---|--:|--:|--:|--:|"
    )
    with ev.distribute.local_cluster(4, 1) as cluster, contextlib.ExitStack() as stack:
        proxies = [CountingProxy(address) for address in cluster.processes]
        for proxy in proxies:
            stack.callback(proxy.close)
        stack.callback(membership.leave)
        for servers in (1, 2, 4):
            membership.leave()
            *addresses, worker = (proxy.address for proxy in proxies)
            membership.connect(
                tf.train.ClusterSpec({"ps": addresses[:servers], "worker": [worker]})
            )
            strategy, counts = tf.distribute.ParameterServerStrategy(cluster), []
            for is_ours in (False, True):
                run = make_step(criteo, strategy, is_ours)
                before = np.sum([proxy.counts() for proxy in proxies], axis=0)
                run(STEPS)
                counts.append(
                    (np.sum([proxy.counts() for proxy in proxies], axis=0) - before) / STEPS
                )
            (stock_calls, stock_bytes), (calls, size) = counts
            cells = f"{stock_calls:.0f} | {calls:.0f} | {stock_bytes / 1e6:.1f} | {size / 1e6:.1f}"
            print(f"| {servers} | {cells} |", flush=True)


def report_scaling(tables: int, rows: int = 2_000_000) -> None:
    """A pause lasts from the call of `scale` until eight more steps have ended."""
    work = workloads.Workload((rows // tables,) * tables, dim=16, batch=512, optimizer="adagrad")
    ids = workloads.keys_of(np.array(workloads.batches(work)).transpose(0, 2, 1))

    def build() -> keras.Model:
        group = ev.GroupEmbedding(run_ours.make_layers(work), concat=True)
        dense = [keras.layers.Dense(64, "relu"), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((tables,), dtype="int64"), group, *dense])
        model.compile(ev.optimizers.Adagrad(0.01), "mse")
        return model

    def dataset_fn() -> tf.data.Dataset:
        return tf.data.Dataset.from_tensor_slices((ids, np.ones((*ids.shape[:2], 1), "f"))).repeat()

    with ev.distribute.local_cluster(2, 2) as cluster:
        trainer = ev.distribute.Trainer(cluster, build)
        (first, second), workers, (third, spare) = trainer.ps, trainer.workers, cluster.start(2)
        changes = {
            "2 to 3 servers": {"ps": [first, second, third]},
            "3 to 2, without the second": {"ps": [first, third]},
            "2 to 1, without the first": {"ps": [third]},
            "1 to 2": {"ps": [third, first]},
            "A worker more": {"workers": [*workers, spare]},
            "A worker fewer": {"workers": workers},
        }
        ends, plan = [], dict(zip(range(30, 10**6, 30), changes.values(), strict=False))

        def on_step(batch: int, logs: dict) -> None:
            ends.append(time.perf_counter())
            if batch in plan:
                trainer.scale(**plan[batch])

        callback = keras.callbacks.LambdaCallback(on_train_batch_end=on_step)
        trainer.fit(dataset_fn, 1, 30 * len(plan) + 30, [callback], verbose=0)
    print(f"\n| {rows:,} rows in {tables} tables | Pause, s |\n|---|--:|")
    for label, step in zip(changes, plan, strict=True):
        print(f"| {label} | {ends[step + 8] - ends[step]:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", choices=["steps", "traffic", "scaling"])
    parser.add_argument("--tables", type=int, default=1, help="that share the rows, for scaling")
    args = parser.parse_args()
    if args.report == "scaling":
        report_scaling(args.tables)
    else:
        (report_steps if args.report == "steps" else report_traffic)(workloads.WORKLOADS["criteo"])


if __name__ == "__main__":
    main()
