"""A whole model under `model.fit`: embeddings, two hidden layers, a loss and Adagrad."""

import time
from dataclasses import replace

import keras
import numpy as np
import run_ours
import tensorflow as tf
import workloads

import tf_embedvar as ev

STOCK_STEPS = 10  # Keras's Adagrad rewrites every row in every step


def embed(work: workloads.Workload, form: str, ids: keras.KerasTensor) -> keras.KerasTensor:
    """`form` is `group`, `layers`, `stock` (Hashing and Embedding) or `dense_only` (no lookup)."""
    if form == "dense_only":
        return keras.ops.repeat(keras.ops.cast(ids % 2, "float32"), work.dim, axis=1)
    if form == "group":
        return ev.GroupEmbedding(run_ours.make_layers(work), concat=True)(ids)
    if form == "layers":
        layers = run_ours.make_layers(work)
    else:
        layers = [
            keras.Sequential([keras.layers.Hashing(rows), keras.layers.Embedding(rows, work.dim)])
            for rows in work.rows
        ]
    columns = keras.ops.unstack(ids, axis=1)
    return keras.ops.concatenate([f(x) for f, x in zip(layers, columns, strict=True)], axis=1)


def measure(work: workloads.Workload, form: str) -> list[float]:
    ids = keras.Input((len(work.rows),), dtype="int64")
    hidden = embed(work, form, ids)
    for units in (128, 64):
        hidden = keras.layers.Dense(units, activation="relu")(hidden)
    model = keras.Model(ids, keras.layers.Dense(1, activation="sigmoid")(hidden))
    optimizers = keras.optimizers if form == "stock" else ev.optimizers
    model.compile(optimizers.Adagrad(0.01), "binary_crossentropy")

    work = replace(work, steps=STOCK_STEPS) if form == "stock" else work
    inputs = tf.stack(run_ours.make_inputs(work, "stacked"))
    labels = np.random.default_rng(0).integers(0, 2, inputs.shape[:2]).astype("float32")
    starts = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: starts.append(time.perf_counter())
    )
    batches = tf.data.Dataset.from_tensor_slices((inputs, labels)).prefetch(1)
    model.fit(batches, verbose=0, callbacks=[clock])
    return list(np.diff(starts)[workloads.WARMUP_STEPS :] * 1e3)


if __name__ == "__main__":
    workloads.main("fit", measure, forms=("group", "layers", "stock", "dense_only"))
