"""A training run to be killed. Each row counts its own key's occurrences."""

import numpy as np
import tensorflow as tf
from helpers import train

import tf_embedvar as ev

KEYS = 30_000


def ids_of(step):
    return np.random.default_rng(step).integers(0, KEYS, 10_000)


class Run:
    def __init__(self, kind, folder):
        storage = ev.Storage(200_000, folder / "ssd")
        self.layer = ev.EmbeddingVariable(16, embeddings_initializer="zeros", storage=storage)
        self.step, self.kind, self.folder = tf.Variable(0), kind, folder / "saved"
        self.checkpoint = tf.train.Checkpoint(layer=self.layer, step=self.step)

    def restore(self):
        """Returns a function that saves."""
        if self.kind == "stock":
            manager = tf.train.CheckpointManager(self.checkpoint, self.folder, max_to_keep=1)
            manager.restore_or_initialize()
            return manager.save
        manager = ev.checkpoint.IncrementalManager(self.checkpoint, self.folder, max_to_keep=1)
        manager.restore()
        return lambda: manager.save_delta() if self.step % 3 else manager.save()


def train_for_ever(kind, folder, pipe):
    run, optimizer = Run(kind, folder), ev.optimizers.SGD(1.0)
    save = run.restore()
    while True:
        train(run.layer, optimizer, ids_of(int(run.step)), gradient=-1.0)
        run.step.assign_add(1)
        save()
        pipe.send(int(run.step))
