"""Exports, and a model that follows training while it serves."""

from tf_embedvar.serving.exports import export
from tf_embedvar.serving.live import LiveModel

__all__ = ["LiveModel", "export"]
