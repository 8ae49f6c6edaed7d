"""Keras callbacks."""

from typing import Any

import keras
import tensorflow as tf

from tf_embedvar import arguments
from tf_embedvar.checkpoint import IncrementalManager


class IncrementalCheckpoint(keras.callbacks.Callback):
    """Saves a delta now and then during `fit`, and once more at its end if need be.

    Args:
        directory: An `IncrementalManager`, or a folder for one over `Checkpoint(model=model)`.
        save_freq: `"epoch"`, or the number of batches from one save to the next.
        full_every: Every so many saves is a full one, which bounds the time of a restore.
        max_to_keep: How many full saves a manager made here keeps, each with its deltas.
        restore: Whether `fit` starts from the folder's last save, if there is one. It does not
            skip the batches that were trained on before.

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
        if self._restore:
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
        if self._unsaved_batches:
            self._save()

    def _save(self) -> None:
        if self.manager.chain_length < self._full_every:
            self.manager.save_delta()
        else:
            self.manager.save()
        self._unsaved_batches = 0
