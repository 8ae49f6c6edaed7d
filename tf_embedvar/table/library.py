"""Loads the compiled ops, once it knows that they were built for this TensorFlow."""

from importlib import metadata
from pathlib import Path
from typing import Any

import tensorflow as tf

_REBUILD = "run `pip install --no-build-isolation .` in a checkout of tf_embedvar"


def _library_folder() -> Path:
    beside = Path(__file__).parents[1] / "lib"
    if beside.is_dir():
        return beside
    try:  # The Python files come from a checkout, and the ops from its installation.
        return Path(str(metadata.distribution("tf-embedvar").locate_file("tf_embedvar/lib")))
    except metadata.PackageNotFoundError:
        raise ImportError("tf_embedvar's ops are not compiled. Run `pip install .`.") from None


def op_library_path() -> str:
    """Returns the path of the compiled ops, for a C++ host to load."""
    return str(_library_folder() / "libembedvar_ops.so")


def _load() -> Any:
    built_for = (_library_folder() / "tensorflow_version.txt").read_text()
    mismatch = (
        f"tf_embedvar was compiled for TensorFlow {built_for}, and this is TensorFlow "
        f"{tf.__version__}. Install `tensorflow=={built_for}`, or {_REBUILD} to compile it again."
    )
    if built_for.split(".")[:2] != tf.__version__.split(".")[:2]:
        raise ImportError(mismatch)
    try:
        return tf.load_op_library(op_library_path())
    except tf.errors.NotFoundError as error:
        raise ImportError(f"{mismatch} The ops did not load: {error.message}") from None


ops = _load()
