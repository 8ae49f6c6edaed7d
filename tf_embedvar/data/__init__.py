"""Stages for `tf.data` pipelines."""

from tf_embedvar.data.prefetch import prefetch_rows

__all__ = ["prefetch_rows"]
