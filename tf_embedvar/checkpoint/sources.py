"""Finds the tables in a checkpoint or a Keras file, with no model."""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterator

import h5py
import tensorflow as tf

from tf_embedvar.checkpoint import manifest
from tf_embedvar.layers.embedding_variable import FRAME_DATASET
from tf_embedvar.table import checkpointing, stream
from tf_embedvar.table.checkpointing import EXPORTED, SHARD
from tf_embedvar.table.library import ops
from tf_embedvar.table.shards import Shards

_WEIGHTS = "model.weights.h5"


@dataclasses.dataclass
class Source:
    """One saved table."""

    key: str
    frames: Callable[[], Iterator[bytes]]
    # Only in a checkpoint, where rows may also lie in segments, other shards and older checkpoints.
    prefix: str | None = None
    is_scattered: bool = False

    @property
    def object_path(self) -> str:
        return self.key.removesuffix(EXPORTED)

    @functools.cached_property
    def header(self) -> stream.Frame:
        return stream.decode(next(self.frames(), b""))

    @property
    def is_self_contained(self) -> bool:
        return self.header.kind != stream.DELTA and not self.is_scattered

    def restore(self, shards: Shards, resize: bool = False) -> None:
        if self.prefix is None:
            stream.restore(shards, self.frames(), resize)
        else:
            checkpointing.restore(self.prefix, {self.key: shards}, resize=resize)


@contextlib.contextmanager
def open_sources(path: str) -> Iterator[list[Source]]:
    with stream.naming(path), contextlib.ExitStack() as files:
        if prefix := _checkpoint_at(path):
            yield in_checkpoint(prefix)
        else:
            yield _in_weights([files.enter_context(h5py.File(x)) for x in _weights_at(path, files)])


def _checkpoint_at(path: str) -> str | None:
    candidates = [path, os.path.join(path, "variables", "variables")]
    if tf.io.gfile.isdir(path):
        candidates += [os.path.join(path, save.name) for save in manifest.load(path)[-1:]]
        candidates += [tf.train.latest_checkpoint(path) or path]
    return next((x for x in candidates if tf.io.gfile.exists(f"{x}.index")), None)


def in_checkpoint(prefix: str) -> list[Source]:
    entries = {entry.decode() for entry in ops.embed_var_list_entries(prefix).numpy()}

    def frames(key: str) -> Iterator[bytes]:
        saved = (ops.embed_var_read_saved_frame(prefix, key, n).numpy() for n in itertools.count())
        return itertools.takewhile(bool, saved)

    streams = {entry.partition("/.FRAMES/")[0] for entry in entries if "/.FRAMES/" in entry}
    streams |= {entry for entry in entries if entry.endswith(EXPORTED)}
    return [
        Source(
            key,
            functools.partial(frames, stream_key),
            prefix,
            is_scattered=key != stream_key or f"{key}/.SEGMENTS/0" in entries,
        )
        for key, stream_key in {name.partition(SHARD)[0]: name for name in streams}.items()
    ]


def _weights_at(path: str, files: contextlib.ExitStack) -> list[str]:
    """Returns local HDF5 files. Temporary ones go when `files` closes."""

    def scratch() -> str:
        return files.enter_context(tempfile.TemporaryDirectory())

    def local(file: str) -> str:
        if "://" not in file:
            return file
        tf.io.gfile.copy(file, copy := os.path.join(scratch(), "copy"))
        return copy

    if tf.io.gfile.isdir(path):
        path = os.path.join(path, _WEIGHTS)
    if not tf.io.gfile.exists(path):
        raise FileNotFoundError(f"There is no checkpoint or Keras file at '{path}'.")
    if path.endswith(".keras"):
        with zipfile.ZipFile(local(path)) as archive:
            return [archive.extract(_WEIGHTS, scratch())]
    if not path.endswith(".json"):
        return [local(path)]
    with tf.io.gfile.GFile(path) as file:
        try:
            shards = set(tf.nest.flatten(json.load(file)["weight_map"]))
        except ValueError as error:
            raise OSError(error) from None
    return [local(os.path.join(os.path.dirname(path), os.path.basename(x))) for x in shards]


def _in_weights(files: list[h5py.File]) -> list[Source]:
    tables: dict[str, dict[int, h5py.Dataset]] = {}

    def visit(name: str, node: h5py.HLObject) -> None:  # not through links to other files
        match = re.fullmatch(rf"(?:(.*)/)?vars/{FRAME_DATASET}(\d+)", name)
        if match and isinstance(node, h5py.Dataset):
            tables.setdefault(match[1] or "", {})[int(match[2])] = node

    def frames(datasets: dict[int, h5py.Dataset]) -> Iterator[bytes]:
        for _, dataset in sorted(datasets.items()):
            is_plain = dataset.dtype == "uint8" and not (dataset.external or dataset.is_virtual)
            if not is_plain or dataset.size > dataset.file.id.get_filesize():
                raise OSError(f"'{dataset.name}' is not a frame that lies within the file.")
            yield dataset[()].tobytes()

    for file in files:
        file.visititems(visit)
    return [Source(path, functools.partial(frames, found)) for path, found in tables.items()]
