"""What an export that is under way asks of the tables that it meets."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import tensorflow as tf

from tf_embedvar.internals import in_save_context

if TYPE_CHECKING:
    from tf_embedvar.table.lookup import FlatFeature


@dataclasses.dataclass(frozen=True)
class Export:
    quantize: str | None = None
    # In place of the lookup op: gives each feature's vectors.
    look_up: Callable[[Sequence["FlatFeature"]], list[tf.Tensor]] | None = None


_export: contextvars.ContextVar[Export | None] = contextvars.ContextVar("export", default=None)


@contextlib.contextmanager
def exporting(export: Export) -> Iterator[None]:
    token = _export.set(export)
    try:
        yield
    finally:
        _export.reset(token)


def current_export() -> Export | None:
    return _export.get() or (Export() if in_save_context() else None)
