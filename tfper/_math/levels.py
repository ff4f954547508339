"""The layout of a tree in one vector of nodes, and how parents follow their children.

    nodes = [ root | level 1 | level 2 | ... | leaves ]

Node `i` of a level has the children `i * fanout` to `(i + 1) * fanout - 1` of the next. Each level
is padded to whole groups of children with the reduction's identity. A parent is always recomputed
from its children, in one fixed order, so the nodes are a function of the leaves alone.

One flat vector is the layout that a TPU updates in place.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable

import tensorflow as tf

from tfper._types import Size
from tfper._xla import loops, ops, scatters, tuning

MAX_CAPACITY = 2**30
"""Keeps every node index, and every sum of two slots, within int32."""

_DENSE_NODES = 256


@dataclasses.dataclass(frozen=True)
class Reduction:
    """How two nodes combine, and the value of a node that holds nothing."""

    name: str
    combine: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    reduce: Callable[..., tf.Tensor]
    identity: float
    accepts: Callable[[tf.Tensor], tf.Tensor] = lambda values: ~tf.math.is_nan(values)
    """Which values may be leaves."""

    def parents(self, children: tf.Tensor) -> tf.Tensor:
        """Combines `[n, fanout]` children, half with half. XLA would choose a reduction's order."""
        while children.shape[1] > 2:
            half = children.shape[1] // 2
            children = self.combine(children[:, :half], children[:, half:])
        return self.combine(*tf.unstack(children, axis=1))


SUM = Reduction("sum", tf.add, tf.reduce_sum, 0.0, lambda x: (x >= 0) & (x < math.inf))
MIN = Reduction("min", tf.minimum, tf.reduce_min, math.inf)
MAX = Reduction("max", tf.maximum, tf.reduce_max, -math.inf)


class Layout:
    """The levels of a tree over `capacity` leaves, and their upkeep. The root is level 0."""

    def __init__(self, reduction: Reduction, capacity: int, fanout_bits: int) -> None:
        self.reduction = reduction
        self.bits = fanout_bits
        self.fanout = 1 << fanout_bits
        counts = [capacity, -(-capacity // self.fanout)]
        while counts[-1] > 1:
            counts.append(-(-counts[-1] // self.fanout))
        self.capacity = capacity
        self.counts = counts[::-1]
        self.depth = len(counts) - 1
        padded = [-(-count // self.fanout) * self.fanout for count in self.counts]
        *self.offsets, self.size = itertools.accumulate(padded, initial=0)
        self.first_leaf = self.offsets[-1]

    def children(self, nodes: tf.Tensor, level: tf.Tensor, parents: tf.Tensor) -> tf.Tensor:
        """Returns the `[n, fanout]` children of `parents`, which are nodes of `level`."""
        first = tf.gather(self.offsets[1:], level) + parents * self.fanout
        return ops.read_runs(nodes, first, self.fanout)

    def update_ancestors(self, nodes: tf.Tensor, leaves: tf.Tensor) -> tf.Tensor:
        """Recomputes every node above `leaves`, a vector of indices within the capacity."""
        # The levels near the root are cheaper to recompute whole.
        rows = leaves.shape.num_elements() or 0
        limit = max(_DENSE_NODES, tuning.CURRENT.get().nodes_per_scattered_row * rows)
        dense = sum(count <= limit for count in self.counts[:-1])

        def step(above: tf.Tensor, nodes: tf.Tensor) -> tf.Tensor:
            level = self.depth - above
            parents = tf.bitwise.right_shift(leaves, above * self.bits)
            children = functools.partial(self.children, nodes, level, parents)
            values = ops.gathered(lambda: self.reduction.parents(children()), leaves)
            return scatters.scatter(nodes, tf.gather(self.offsets, level) + parents, values)

        if not tuning.CURRENT.get().on_cpu:
            nodes = loops.for_steps(1, self.depth - dense + 1, step, nodes)
            return self._recompute_at_once(nodes, dense)
        # On a CPU a loop compiles faster and runs as fast, and joining the levels would be slow.
        nodes = loops.for_steps(1, tf.constant(self.depth - dense + 1, tf.int32), step, nodes)
        looped = min(tuning.CURRENT.get().top_levels_in_loop, self.depth)
        for level in reversed(range(looped, dense)):
            children = nodes[self.offsets[level + 1] :][: self.counts[level] * self.fanout]
            parents = self.reduction.parents(tf.reshape(children, [-1, self.fanout]))
            nodes = ops.write_run(nodes, self.offsets[level], ops.materialize(parents))
        if not looped:
            return nodes
        return self._recompute_runs(nodes, looped - 1, 0, self.counts[looped - 1])

    def _recompute_at_once(self, nodes: tf.Tensor, top: int) -> tf.Tensor:
        """Recomputes the `top` levels, with a single write."""
        levels = [nodes[self.offsets[top] :][: self.counts[top - 1] * self.fanout]]
        for count in reversed(self.counts[:top]):
            parents = self.reduction.parents(tf.reshape(levels[0], [count, self.fanout]))
            spare = -count % self.fanout
            padded = tf.pad(parents, [[0, spare]], constant_values=self.reduction.identity)
            is_last = len(levels) == top > 1  # The root can be computed by the write itself.
            levels.insert(0, padded if is_last else ops.materialize(padded))
        return ops.write_run(nodes, 0, tf.concat(levels[:-1], 0))

    def write_leaf_run(self, nodes: tf.Tensor, start: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        """Writes consecutive leaves from `start` on, and recomputes every node above them."""
        nodes = ops.write_run(nodes, self.first_leaf + start, values)
        width = min(-(-(int(values.shape[0]) - 1) // self.fanout) + 1, self.counts[-2])
        return self._recompute_runs(nodes, self.depth - 1, start, width)

    def _recompute_runs(self, nodes: tf.Tensor, lowest: int, start: Size, width: int) -> tf.Tensor:
        """Recomputes `width` nodes of each level from `lowest` up, from above leaf `start` on."""

        def step(level: tf.Tensor, nodes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            count = tf.gather(self.counts, level)
            first = tf.bitwise.right_shift(start, (self.depth - level) * self.bits)
            first = tf.maximum(tf.minimum(first, count - width), 0)
            first_child = tf.gather(self.offsets[1:], level) + first * self.fanout
            children = ops.read_run(nodes, first_child, width * self.fanout)
            children = tf.reshape(children, [width, self.fanout])
            # Near the root the run is wider than the level. What lies past that stays as it is.
            first += tf.gather(self.offsets, level)
            old = ops.read_run(nodes, first, width)
            new = tf.where(tf.range(width) < count, self.reduction.parents(children), old)
            return level - 1, ops.write_run(nodes, first, ops.materialize(new))

        return tf.while_loop(lambda level, _: level >= 0, step, (lowest, nodes))[1]

    def covering_nodes(self, start: tf.Tensor, stop: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns node indices and a mask. The unmasked nodes cover leaves `[start, stop)` once.

        `start` and `stop` are int64 scalars between 0 and the capacity.
        """
        # Padding holds the identity, so a range may run on through it. The whole range is the root.
        whole = tf.constant(self.fanout**self.depth, tf.int64)
        stop = tf.where(tf.equal(stop, self.capacity), whole, stop)
        shifts = tf.range(self.depth, -1, -1, dtype=tf.int64)[:, None] * self.bits
        low = -tf.bitwise.right_shift(-start, shifts)
        high = tf.bitwise.right_shift(stop, shifts)
        # Each level supplies the nodes at its two ends whose parents reach outside the range.
        left_end = tf.minimum(-(-low & -self.fanout), high)
        right_start = tf.maximum(high & -self.fanout, left_end)
        steps = tf.range(self.fanout, dtype=tf.int64)
        left = low + steps
        right = right_start + steps
        indices = tf.concat([left, right], 1)
        used = tf.concat([left < left_end, right < high], 1)
        used &= indices < tf.constant(self.counts, tf.int64)[:, None]
        return tf.cast(indices, tf.int32) + tf.constant(self.offsets)[:, None], used
