"""tf_embedvar through its public API: a GroupEmbedding and Adagrad in a tf.function."""

import numpy as np
import tensorflow as tf
import workloads

import tf_embedvar as ev


def make_layers(work: workloads.Workload, options=lambda rows: {}) -> list[ev.EmbeddingVariable]:
    combiner = "mean" if work.bag > 1 else None
    layers = [
        ev.EmbeddingVariable(work.dim, combiner=combiner, **options(rows)) for rows in work.rows
    ]
    for layer, rows in zip(layers, work.filled, strict=True):
        for keys in workloads.fill_chunks(rows):
            layer.table.insert(keys, tf.fill([len(keys), work.dim], 0.1))
    return layers


def make_step(work: workloads.Workload, layers: list[ev.EmbeddingVariable], form: str):
    """`form` is `list`, a tensor for each feature, as the TensorFlow peers get them; `stacked`,
    one tensor in and one out, as FBGEMM gets them; or `layers`, with no group.
    """
    group = ev.GroupEmbedding(layers, concat=form == "stacked")
    optimizer = ev.optimizers.Adagrad(0.01)
    upstream = [tf.random.normal([work.batch, work.dim]) for _ in layers]
    if form == "stacked":
        upstream = tf.concat(upstream, axis=1)

    def lookup(ids):
        if form == "layers":
            return [layer(x) for layer, x in zip(layers, ids, strict=True)]
        return group(ids)

    def train(ids):
        with tf.GradientTape() as tape:
            vectors = lookup(ids)
        weights = group.trainable_weights
        optimizer.apply(tape.gradient(vectors, weights, upstream), weights)
        return vectors

    return tf.function(train if work.optimizer else lookup)


def make_inputs(work: workloads.Workload, form: str) -> list:
    batches = [[workloads.keys_of(r) for r in batch] for batch in workloads.batches(work)]
    if form == "stacked":
        return [tf.constant(np.stack(batch, axis=1)) for batch in batches]
    return [[tf.constant(keys) for keys in batch] for batch in batches]


def measure(work: workloads.Workload, form: str = "list") -> list[float]:
    layers = make_layers(work)
    times = workloads.step_times(make_step(work, layers, form), make_inputs(work, form))
    for layer in layers:
        layer.table.close()
    return times


if __name__ == "__main__":
    workloads.main("ours", measure, forms=("list", "stacked", "layers"))
