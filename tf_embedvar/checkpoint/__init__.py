"""Incremental checkpoints, and single tables out of saved files."""

from tf_embedvar.checkpoint.incremental import IncrementalManager
from tf_embedvar.checkpoint.reading import list_tables, read_rows, warm_start

__all__ = ["IncrementalManager", "list_tables", "read_rows", "warm_start"]
