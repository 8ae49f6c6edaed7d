"""A way out of TensorFlow's and Keras's scopes, all of which belong to a thread."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")


def unscoped(work: Callable[[], Result]) -> Result:
    """Runs eagerly, under no strategy, trace or variable creator. `tf.init_scope` keeps those."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()
