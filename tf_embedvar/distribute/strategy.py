"""A ParameterServerStrategy whose servers can change."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_embedvar import internals
from tf_embedvar.distribute import membership
from tf_embedvar.scopes import unscoped
from tf_embedvar.table.layout import Layout, device_of
from tf_embedvar.table.shards import Shards, remote_tables


class ElasticStrategy(tf.distribute.experimental.ParameterServerStrategy):
    """Over the cluster that this process is connected to. It knows every variable made under it."""

    def __init__(self, protocol: str | None) -> None:
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            membership.spec(), rpc_layer=protocol or "grpc"
        )
        super().__init__(resolver)
        internals.take_over_placement(self)
        self._layouts = [Layout.even([device_of("ps", task) for task in membership.tasks("ps")])]
        self._variables: list[weakref.ref[tf.Variable]] = []
        self.changes = 0  # of the servers, each of which makes all traces stale
        self._turns = itertools.count()

    @contextlib.contextmanager
    def scope(self) -> Iterator["ElasticStrategy"]:
        with contextlib.ExitStack() as stack:
            if tf.distribute.get_strategy() is not self:
                stack.enter_context(tf.variable_creator_scope(self._place))
            yield stack.enter_context(super().scope())

    @property
    def layout(self) -> Layout:
        return self._layouts[-1]

    @layout.setter
    def layout(self, layout: Layout) -> None:
        self._layouts.append(layout)  # a recovery that was interrupted leaves tables on older ones

    def tables(self) -> list[Shards]:
        own = set(map(id, self._layouts))
        return [shards for shards in remote_tables() if id(shards.layout) in own]

    def variables_beyond(self, servers: Sequence[str]) -> list[tf.Variable]:
        alive = (reference() for reference in self._variables)
        return [
            x for x in alive if x is not None and "/job:ps/" in x.device and x.device not in servers
        ]

    def copy_variables(self, layout: Layout, are_lost: bool = False) -> Callable[[], None]:
        """Copies variables to the servers that stay, and returns what switches over to the copies.

        Those of one server stay together, so that slots stay beside their weights.
        """
        moving = self.variables_beyond(layout.servers)
        leaving = sorted({variable.device for variable in moving})
        targets = dict(zip(leaving, itertools.cycle(reversed(layout.servers)), strict=False))

        def copy(variable: tf.Variable) -> tf.Variable:
            value = None if are_lost else variable.read_value()
            with tf.device(targets[variable.device]):
                if value is None:
                    value = tf.zeros([size or 0 for size in variable.shape], variable.dtype)
                return tf.Variable(value, shape=variable.shape)

        pairs = unscoped(lambda: [(x, copy(x)) for x in moving])

        def switch() -> None:
            for variable, moved in pairs:
                internals.move_variable(variable, moved)

        return switch

    def _place(self, create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        """Runs after the stock strategy, which takes the servers to be numbered without gaps."""
        if arguments.get("colocate_with") is not None:
            variable = create(**arguments)
        else:
            with tf.device(self.layout.servers[next(self._turns) % len(self.layout.servers)]):
                variable = create(**arguments)
        self._variables.append(weakref.ref(variable))
        return variable
