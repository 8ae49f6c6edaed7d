"""The one grouped update."""

import dataclasses
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_embedvar.table.library import ops
from tf_embedvar.table.table import Table

Packets = Mapping[Table, tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Step:
    """What an optimizer asks of its tables, apart from their gradients."""

    optimizer: str  # a name that custom_ops/core/optimizer.cc knows
    settings: Mapping[str, float]
    identity: int  # tells a displaced optimizer from a new one of its class
    learning_rate: Any
    iterations: Any
    clip_value: float = 0.0


def new_identity() -> int:
    return secrets.randbits(63)


def update(step: Step, packets: Packets, scales: Any, weight_decays: Sequence[float]) -> None:
    """Applies one step to all the tables, or to none. `scales` is a scalar or one for each."""
    ops.embed_var_update(
        tables=[table.handle for table in packets],
        packets=list(packets.values()),
        identity=step.identity,
        learning_rate=step.learning_rate,
        iterations=step.iterations,
        scales=scales,
        settings=tf.constant(list(step.settings.values()), tf.float64),
        optimizer=step.optimizer,
        setting_names=list(step.settings),
        weight_decays=weight_decays,
        clip_value=step.clip_value,
    )


def squared_norms(packets: Packets, scale: float) -> tf.Tensor:
    """Returns each table's squared gradient norm, once repeated keys are summed and scaled."""
    handles = [table.handle for table in packets]
    return ops.embed_var_squared_norms(handles, list(packets.values()), scale)
