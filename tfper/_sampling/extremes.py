"""Tracks the smallest or largest of one value per slot, in a fraction of a byte per slot."""

from collections.abc import Callable

import tensorflow as tf

from tfper._math.levels import Reduction
from tfper._state.nodes import Nodes
from tfper._xla import Rows, Variables

_BLOCK = 16


class Extreme:
    """A min or max tree with one leaf per block of slots. The values themselves lie elsewhere."""

    def __init__(self, variables: Variables, name: str, kind: Reduction, capacity: int) -> None:
        self._reduction = kind
        self._capacity = capacity
        self._nodes = Nodes(variables, name, kind, -(-capacity // _BLOCK))

    def value(self) -> tf.Tensor:
        """The extreme over all slots, or an infinity if none has a value."""
        return self._nodes.root()

    def refresh(self, slots: tf.Tensor, read: Callable[[tf.Tensor], tuple]) -> None:
        """Recomputes the blocks of `slots`. `read` maps slots to their values, and which count."""
        blocks = tf.truncatediv(slots, _BLOCK)
        members = tf.minimum(blocks[:, None] * _BLOCK + tf.range(_BLOCK), self._capacity - 1)
        values, counted = read(members)
        values = tf.where(counted, values, self._reduction.identity)
        self._nodes.write(Rows(blocks), self._reduction.parents(values))
