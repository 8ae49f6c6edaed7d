"""Serves an export, and follows a folder of checkpoints."""

import functools
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from tf_embedvar import arguments
from tf_embedvar.serving.loaded import LoadedExport, State
from tf_embedvar.serving.matching import Mismatch
from tf_embedvar.serving.updates import Updates
from tf_embedvar.table import stream


class _Version:
    def __init__(self, path: str, state: State, export: LoadedExport) -> None:
        self.path, self.state, self.captures = path, state, export.captures(state)
        self.requests: list[None] = []  # as long as there are requests: appending needs no lock


class LiveModel:
    """Serves an export from any number of threads, and keeps it up to date.

    Each request sees one version of the whole model, and none waits for an update to be read. A
    damaged or half-written update is logged, listed in `errors` and skipped.

    Call it as the model was called. Every signature is a method too, such as `serving_default`.
    Make it inside `ev.storage_scope` to serve tables that are larger than memory.

    Args:
        path: A SavedModel from `ev.serving.export`, `model.export` or an `ExportArchive`.
        updates: The folder of an `IncrementalManager` or a `tf.train.CheckpointManager`, which need
            not exist yet. Its newest sound checkpoint is served in place of the export's weights.
        poll_seconds: How often to look there. With `None`, only `refresh` does.
    """

    def __init__(
        self, path: Any, updates: Any = None, *, poll_seconds: float | None = 0.25
    ) -> None:
        if poll_seconds is not None:
            poll_seconds = arguments.number("LiveModel", "poll_seconds", poll_seconds, above=0)
        path = os.fspath(path)
        self._version: _Version | None = None
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._updates = None if updates is None else Updates(os.fspath(updates))
        with stream.naming(path):
            self._export = LoadedExport(path)
        self._default = (
            "serve" if "serve" in self._export.endpoints else min(self._export.endpoints)
        )
        if self._updates and self._export.is_portable:
            raise ValueError(
                f"'{path}' is portable, and cannot take updates. Use `portable=False`."
            )
        if not (self._updates and self._updates.advance(self._apply, fatal=(Mismatch,))):
            with stream.naming(path):
                self._publish(path, self._export.read(None, None))
        if self._updates and poll_seconds:
            follow = functools.partial(_follow, weakref.ref(self), self._closing, poll_seconds)
            threading.Thread(target=follow, name="LiveModel", daemon=True).start()
            weakref.finalize(self, _wait_for, self._lock, self._closing)

    @property
    def version(self) -> str:
        """The path of the checkpoint that is being served, or else of the export."""
        return self._current().path

    @property
    def errors(self) -> dict[str, str]:
        """Why each checkpoint that is newer than `version` was skipped, by its path."""
        return self._updates.errors if self._updates else {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._answer(self._default, args, kwargs)[0]

    def with_version(self, *args: Any, **kwargs: Any) -> tuple[Any, str]:
        """Returns the outputs, and the version that gave them."""
        return self._answer(self._default, args, kwargs)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or name not in self._export.endpoints:
            raise AttributeError(f"LiveModel has no attribute or signature called '{name}'.")
        return lambda *args, **kwargs: self._answer(name, args, kwargs)[0]

    def refresh(self) -> bool:
        """Looks for an update now, and returns whether it applied one."""
        with self._lock:
            if self._updates is None or self._closing.is_set():
                return False
            self._flatten()  # if that failed last time
            applied = self._updates.advance(self._apply)
            self._flatten()
            return applied

    def close(self) -> None:
        """Stops following, waits for the requests under way, and frees the tables."""
        self._closing.set()
        with self._lock:
            self._replace(None)

    def __enter__(self) -> "LiveModel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _current(self) -> _Version:
        if (version := self._version) is None:
            raise ValueError("This LiveModel was closed.")
        return version

    def _answer(self, name: str, args: Any, kwargs: Any) -> tuple[Any, str]:
        while True:
            version = self._current()
            version.requests.append(None)
            try:
                if version is self._version:  # or else `_replace` may have missed this request
                    endpoint = self._export.endpoints[name]
                    return endpoint(version.captures[name], args, kwargs), version.path
            finally:
                version.requests.pop()

    def _apply(self, prefix: str) -> None:
        with stream.naming(prefix):
            state = self._export.read(prefix, self._version.state if self._version else None)
        self._publish(prefix, state)

    def _flatten(self) -> None:
        version = self._current()
        if any(version.state.bases):
            self._publish(version.path, version.state.flattened())

    def _publish(self, path: str, state: State) -> None:
        self._replace(_Version(path, state, self._export))

    def _replace(self, version: _Version | None) -> None:
        """Returns once no request is left on the old version, whose own tables it frees."""
        old, self._version = self._version, version
        if old is None:
            return
        while old.requests:
            time.sleep(0.001)
        kept = [*version.state.tables, *version.state.bases] if version else []
        for table in {*old.state.tables, *old.state.bases}.difference(kept):
            if table is not None:
                table.close()


def _follow(reference: weakref.ref[LiveModel], closing: threading.Event, seconds: float) -> None:
    """Holds the model only while it refreshes, so that one that is dropped is collected."""
    last_problem = None
    while not closing.wait(seconds) and (model := reference()) is not None:
        try:
            model.refresh()
        except Exception as error:
            if str(error) != last_problem:
                logging.getLogger("tf_embedvar").error("Cannot take further updates: %s", error)
            last_problem = str(error)
        del model


def _wait_for(lock: threading.Lock, closing: threading.Event) -> None:
    """At exit too: a thread that is inside an op when Python ends would abort the process."""
    closing.set()
    with lock:
        pass
