"""Keras optimizers that train a whole model: its dense weights and its tables."""

from tf_embedvar.optimizers.deeprec import AdagradDecay, AdamAsync, GroupFtrl
from tf_embedvar.optimizers.split import Split
from tf_embedvar.optimizers.standard import SGD, Adagrad, Adam, AdamW, Ftrl, RowWiseAdagrad

__all__ = [
    "SGD",
    "Adagrad",
    "AdagradDecay",
    "Adam",
    "AdamAsync",
    "AdamW",
    "Ftrl",
    "GroupFtrl",
    "RowWiseAdagrad",
    "Split",
]
