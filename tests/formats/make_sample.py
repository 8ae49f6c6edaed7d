"""Writes the sample of a new format version: `python make_sample.py FOLDER`.

Samples of released versions are never written again. Every later release must open them.
"""

import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tf_embedvar as ev

PROBE = np.array([[-(2**63)] * 2, [-1, -1], [7, 7], [12, 12], [2**40, 2**40]])


def make_model():
    counted = ev.EmbeddingVariable(
        3, name="counted", seed=1, admission=ev.CounterFilter(2), row_dtype="float16"
    )
    bloomed = ev.EmbeddingVariable(2, name="bloomed", seed=2, admission=ev.BloomFilter(2, 100))
    ids = keras.Input((2,), dtype="int64")
    vectors = ev.GroupEmbedding([counted, bloomed], concat=True, name="group")(ids)
    model = keras.Model(ids, keras.layers.Dense(1)(vectors))
    model.compile(ev.optimizers.Adagrad(0.1), "mse")
    return model


def contents(model):
    """Returns the tables' arrays by name, and what the model predicts before and after a step."""
    arrays = {"before": model(PROBE).numpy()}
    for layer in model.get_layer("group").layers:
        fields = vars(layer.table.snapshot())
        arrays |= {f"{layer.name}/{k}": v for k, v in (fields.pop("slots") | fields).items()}
    model.train_on_batch(PROBE, np.ones(len(PROBE)))
    return arrays | {"after": model(PROBE).numpy()}


def main(folder):
    def train(*keys):
        model.train_on_batch(np.stack([keys, keys], axis=1), np.zeros(len(keys)))

    with tempfile.TemporaryDirectory() as ssd, ev.storage_scope(ev.Storage(200, ssd)):
        model = make_model()
        manager = ev.checkpoint.IncrementalManager(tf.train.Checkpoint(model), folder / "chain")
        train(*[-(2**63), *range(-1, 10)] * 2, 12)
        counted = model.get_layer("group").layers[0].table
        counted.insert(range(100, 2500), np.ones((2400, 3)))  # enough to seal a segment
        manager.save()
        counted.remove([3, *range(100, 2490)])
        train(7, 13, 14, 14)
        manager.save_delta()
        tf.train.Checkpoint(model).write(str(folder / "ckpt"))
        model.save(folder / "model.keras")
        model.save_weights(folder / "model.weights.h5")
        model.export(folder / "export", verbose=False)
        ev.serving.export(model, folder / "int8", quantize="int8")
        np.savez_compressed(folder / "expected.npz", **contents(model))


def add_shards(folder):
    with ev.distribute.local_cluster(2, 1) as cluster:
        trainer = ev.distribute.Trainer(cluster, make_model)
        with trainer.strategy.scope():
            trainer.model.optimizer.build(trainer.model.trainable_weights)
        checkpoint = tf.train.Checkpoint(trainer.model)
        checkpoint.read(str(folder / "ckpt")).assert_consumed()
        checkpoint.write(str(folder / "sharded"))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
    add_shards(Path(sys.argv[1]).absolute())
