"""Keras callbacks."""

from typing import Any

import keras
import tensorflow as tf

from tf_embedvar import arguments
from tf_embedvar.checkpoint import IncrementalManager


class IncrementalCheckpoint(keras.callbacks.Callback):
    """Saves a delta now and then during `fit`, and once more at its end.

    Args:
        directory: An `IncrementalManager`, or a folder for one over `Checkpoint(model=model)`.
        save_freq: `"epoch"`, or the number of batches from one save to the next.
        full_every: Every so many saves is a full one, which bounds the time of a restore.
        max_to_keep: How many full saves a manager made here keeps, each with its deltas.
        restore: Whether `fit` starts from the folder's last save, if there is one. The model must
            then be built. It skips neither the batches nor the epochs that were trained on before.

    Attributes:
        manager: The `IncrementalManager`.
    """

    def __init__(
        self,
        directory: Any,
        save_freq: int | str = "epoch",
        full_every: int = 10,
        max_to_keep: int | None = 5,
        restore: bool = False,
    ) -> None:
        super().__init__()
        owner = type(self).__name__
        by_epoch = save_freq == "epoch"
        self._batches = None if by_epoch else arguments.integer(owner, "save_freq", save_freq)
        self._full_every = arguments.integer(owner, "full_every", full_every)
        self._restore = restore
        self._owns_manager = not isinstance(directory, IncrementalManager)
        self.manager: IncrementalManager = (
            IncrementalManager(tf.train.Checkpoint(), directory, max_to_keep)
            if self._owns_manager
            else directory
        )
        self._unsaved_batches = self._next_batch = 0

    def on_train_begin(self, logs: Any = None) -> None:
        if self._owns_manager:
            self.manager.checkpoint.model = self.model
        if self._restore and self.manager.latest_checkpoint:
            model = self.model
            if not model.built:
                raise ValueError(
                    f"{type(self).__name__}: to resume, call the model on a batch before `fit`. "
                    "Keras would not restore the weights that it has yet to make."
                )
            if not model.optimizer.built:  # or its lists of slots are skipped
                with model.distribute_strategy.scope():
                    model.optimizer.build(model.trainable_variables)
            self.manager.restore()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._next_batch = 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._unsaved_batches += batch + 1 - self._next_batch  # several, by `steps_per_execution`
        self._next_batch = batch + 1
        if self._batches and self._unsaved_batches >= self._batches:
            self._save()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not self._batches:
            self._save()

    def on_train_end(self, logs: Any = None) -> None:
        self._save()  # even after no further step: weights may now be averaged, or the best ones

    def _save(self) -> None:
        if self.manager.chain_length < self._full_every:
            self.manager.save_delta()
        else:
            self.manager.save()
        self._unsaved_batches = 0
