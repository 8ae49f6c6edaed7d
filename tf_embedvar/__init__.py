"""Embedding tables with no vocabulary, for TensorFlow 2 and Keras."""

# First, so that a TensorFlow that does not match fails before anything is built on it.
from tf_embedvar.table.library import op_library_path  # isort: skip

from tf_embedvar import callbacks, checkpoint, data, distribute, optimizers, serving
from tf_embedvar.layers.embedding_variable import EmbeddingVariable
from tf_embedvar.layers.functions import (
    embedding_lookup,
    embedding_lookup_sparse,
    get_embedding_variable,
    group_embedding_lookup,
    group_embedding_lookup_sparse,
    safe_embedding_lookup_sparse,
)
from tf_embedvar.layers.group_embedding import Feature, GroupEmbedding
from tf_embedvar.table.admission import BloomFilter, CounterFilter
from tf_embedvar.table.eviction import Capacity, L2Threshold, StepsToLive
from tf_embedvar.table.rows import Rows
from tf_embedvar.table.storage import Storage, storage_scope
from tf_embedvar.table.table import Table

__version__ = "0.1.0"

__all__ = [
    "BloomFilter",
    "Capacity",
    "CounterFilter",
    "EmbeddingVariable",
    "Feature",
    "GroupEmbedding",
    "L2Threshold",
    "Rows",
    "StepsToLive",
    "Storage",
    "Table",
    "callbacks",
    "checkpoint",
    "data",
    "distribute",
    "embedding_lookup",
    "embedding_lookup_sparse",
    "get_embedding_variable",
    "group_embedding_lookup",
    "group_embedding_lookup_sparse",
    "op_library_path",
    "optimizers",
    "safe_embedding_lookup_sparse",
    "serving",
    "storage_scope",
]
