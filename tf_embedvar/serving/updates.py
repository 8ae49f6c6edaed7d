"""Chooses which checkpoint of a folder to serve next."""

import logging
import os
import time
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tf_embedvar.checkpoint import manifest

_logger = logging.getLogger("tf_embedvar")


class Update(NamedTuple):
    path: str
    stamp: object  # changes when the checkpoint is written again
    save: manifest.Save | None = None  # if an `IncrementalManager` wrote it


class _Failure(NamedTuple):
    message: str
    since: float
    retry_at: float


class Updates:
    """A checkpoint that fails is tried again ever more rarely, since it may still be arriving."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._current: Update | None = None
        self._failures: dict[Update | None, _Failure] = {}  # None is the folder's list

    @property
    def errors(self) -> dict[str, str]:
        failures = dict(self._failures)
        return {x.path if x else self._folder: failure.message for x, failure in failures.items()}

    def advance(self, apply: Callable[[str], None], fatal: tuple[type, ...] = ()) -> bool:
        """Applies the newest checkpoint that is sound and newer than the last one applied."""
        try:
            listed = self._list()
        except Exception as error:
            self._fail(None, error)
            return False
        start = listed.index(self._current) + 1 if self._current in listed else 0
        self._failures = {x: f for x, f in self._failures.items() if x in listed[start:]}
        for end in range(len(listed), start, -1):
            needed = _chain(listed[start:end])
            if any(self._is_resting(update) for update in needed):
                continue
            try:
                for update in needed:
                    if update.save:
                        update.save.verify(self._folder)
                apply(needed[-1].path)
            except Exception as error:
                if isinstance(error, fatal):
                    raise
                self._fail(_culprit(needed, str(error)), error)
                continue
            self._current = needed[-1]
            self._failures = {x: f for x, f in self._failures.items() if x in listed[end:]}
            return True
        return False

    def _list(self) -> list[Update]:
        if saves := manifest.load(self._folder):
            return [Update(os.path.join(self._folder, x.name), x.index_digest, x) for x in saves]
        state = tf.train.get_checkpoint_state(self._folder)
        paths = state.all_model_checkpoint_paths if state else []
        indexes = {path: f"{path}.index" for path in paths if tf.io.gfile.exists(f"{path}.index")}
        return [Update(path, tf.io.gfile.stat(x).mtime_nsec) for path, x in indexes.items()]

    def _is_resting(self, update: Update) -> bool:
        return update in self._failures and time.monotonic() < self._failures[update].retry_at

    def _fail(self, update: Update | None, error: Exception) -> None:
        now = time.monotonic()
        if update not in self._failures:
            _logger.warning("Skipped %s: %s", update.path if update else self._folder, error)
        since = self._failures[update].since if update in self._failures else now
        self._failures[update] = _Failure(str(error), since, now + 0.25 + (now - since) / 2)


def _chain(updates: list[Update]) -> list[Update]:
    """Returns the last of them, after those of its ancestors that are among them."""
    whole = [i for i, update in enumerate(updates) if not (update.save and update.save.parent)]
    return updates[max(whole, default=0) :]


def _culprit(chain: list[Update], message: str) -> Update:
    """Returns the checkpoint whose file the error names, so that its descendants wait too."""
    return next((x for x in chain if f"{os.path.basename(x.path)}." in message), chain[-1])
