"""Chooses which checkpoint of a folder to serve next."""

import logging
import os
import time
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tf_embedvar.checkpoint import manifest
from tf_embedvar.serving.matching import Mismatch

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
        self._began = 0.0
        self._failures: dict[Update | None, _Failure] = {}  # None is the folder's list

    @property
    def errors(self) -> dict[str, str]:
        failures = dict(self._failures)
        return {x.path if x else self._folder: failure.message for x, failure in failures.items()}

    def advance(self, apply: Callable[[str], None], fatal: tuple[type, ...] = ()) -> bool:
        """Applies the newest checkpoint that is sound and newer than the last one applied."""
        self._began = time.monotonic()
        try:
            listed = self._list()
        except Exception as error:
            self._fail(None, error)
            return False
        start = self._first_unserved(listed)
        self._forget_failures_but(listed[start:])
        sound: set[Update] = set()
        while chain := self._newest_chain(listed[start:]):
            try:
                for update in chain:
                    if update.save and update not in sound:
                        update.save.verify(self._folder)
                        sound.add(update)
                apply(chain[-1].path)
            except Exception as error:
                if isinstance(error, fatal):
                    raise
                self._fail(_culprit(chain, error), error)
                continue
            self._current = chain[-1]
            self._forget_failures_but(listed[listed.index(chain[-1]) + 1 :])
            return True
        return False

    def _first_unserved(self, listed: list[Update]) -> int:
        for place, update in enumerate(listed):
            if self._current and update.path == self._current.path:
                return place + (update == self._current)  # or else it was written again
        return 0

    def _newest_chain(self, updates: list[Update]) -> list[Update]:
        """Returns the newest that is worth a try, after those of its ancestors that are given."""
        first, is_blocked, best = 0, False, slice(0)
        for place, update in enumerate(updates):
            if not (update.save and update.save.parent):
                first, is_blocked = place, False
            failure = self._failures.get(update)
            is_blocked |= failure is not None and self._began < failure.retry_at
            best = best if is_blocked else slice(first, place + 1)
        return updates[best]

    def _forget_failures_but(self, updates: list[Update]) -> None:
        self._failures = {x: self._failures[x] for x in updates if x in self._failures}

    def _list(self) -> list[Update]:
        if saves := manifest.load(self._folder):
            return [Update(os.path.join(self._folder, x.name), x.index_digest, x) for x in saves]
        state = tf.train.get_checkpoint_state(self._folder)
        paths = state.all_model_checkpoint_paths if state else []
        indexes = {path: f"{path}.index" for path in paths if tf.io.gfile.exists(f"{path}.index")}
        return [Update(path, tf.io.gfile.stat(x).mtime_nsec) for path, x in indexes.items()]

    def _fail(self, update: Update | None, error: Exception) -> None:
        now = time.monotonic()
        if update not in self._failures:
            _logger.warning("Skipped %s: %s", update.path if update else self._folder, error)
        since = self._failures[update].since if update in self._failures else now
        self._failures[update] = _Failure(str(error), since, now + 0.25 + (now - since) / 2)


def _culprit(chain: list[Update], error: Exception) -> Update:
    """Returns the first checkpoint that is at fault, so that its descendants wait too."""
    if isinstance(error, Mismatch):
        return chain[0]
    message = str(error)
    return next((x for x in chain if f"{os.path.basename(x.path)}." in message), chain[-1])
