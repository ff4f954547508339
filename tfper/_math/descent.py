"""Descents of a sum tree. Each is one loop that moves the whole batch down a level at a time."""

import functools
import math
from collections.abc import Callable

import tensorflow as tf

from tfper._math import children
from tfper._math.levels import Layout
from tfper._math.uniforms import Uniforms
from tfper._types import Size
from tfper._xla import ops, tuning

_State = tuple[tf.Tensor, ...]
# Maps (level, parent, its children's masses, *state) to (chosen child, *state).
_Step = Callable[..., _State]
Method = Callable[[Layout, tf.Tensor, Uniforms, tf.Tensor, Size], tf.Tensor]
"""`draw_independent` or `draw_stratified`."""


def find(layout: Layout, nodes: tf.Tensor, prefix_sums: tf.Tensor) -> tf.Tensor:
    """Returns the leaf that owns each of a vector of prefix sums."""

    def step(_: tf.Tensor, parent: tf.Tensor, masses: tf.Tensor, point: tf.Tensor) -> _State:
        group = children.Children(masses)
        child, before = group.choose(parent, point, group.total)
        return child, point - before

    return _descend(layout, nodes, tf.size(prefix_sums), step, prefix_sums)


def draw_independent(
    layout: Layout, nodes: tf.Tensor, uniforms: Uniforms, rows: tf.Tensor, _count: Size
) -> tf.Tensor:
    """Draws a leaf for each of `rows`, in proportion to its mass.

    Each level has random bits of its own. One float32 has too few to address millions of leaves.
    """

    def step(level: tf.Tensor, parent: tf.Tensor, masses: tf.Tensor) -> _State:
        group = children.Children(masses)
        return group.choose(parent, uniforms(level) * group.total, group.total)[:1]

    return _descend(layout, nodes, tf.size(rows), step)


def draw_stratified(
    layout: Layout, nodes: tf.Tensor, uniforms: Uniforms, strata: tf.Tensor, count: int | tf.Tensor
) -> tf.Tensor:
    """Like `draw_independent`, but row `i` draws from part `strata[i]` of `count` equal ones.

    A row carries not a point but its stratum `[low, high)`, measured from the start of its current
    node. At each level it picks a child with a fresh point in the part that lies inside the node.
    So no random bits run out, and neighbouring strata share their edge all the way down.
    """
    # Differences of the smallest masses would be flushed to zero.
    scale = tf.where(nodes[0] < 2.0**-64, tf.constant(2.0**64, nodes.dtype), 1)
    inverse = 1 / scale

    def step(level: tf.Tensor, parent: tf.Tensor, masses: tf.Tensor, *edges: tf.Tensor) -> _State:
        group = children.Children(masses)
        (low, high) = edges
        total = group.total * scale
        start = tf.where(low > 0, low, 0)
        stop = tf.where(high < total, high, total)
        point = start + uniforms(level) * (stop - start)
        child, before = group.choose(parent, point * inverse, stop * inverse)
        return child, low - before * scale, high - before * scale

    # XLA turns a division by a constant into this product, and the draws must not depend on that.
    width = ops.materialize(nodes[0] * scale * (1 / tf.cast(count, nodes.dtype)))
    low, high = (tf.cast(edges, nodes.dtype) * width for edges in (strata, strata + 1))
    # The last stratum is open at the top, however the sums were rounded.
    high = tf.where(strata < count - 1, high, math.inf)
    return _descend(layout, nodes, tf.size(strata), step, low, high)


def _descend(
    layout: Layout, nodes: tf.Tensor, count: Size, step: _Step, *state: tf.Tensor
) -> tf.Tensor:
    def one_level(level: tf.Tensor, parent: tf.Tensor, *state: tf.Tensor) -> _State:
        gather = functools.partial(layout.children, nodes, level, parent)
        in_branch = tuning.CURRENT.get().gathers_in_branch
        masses = ops.gathered(gather, parent) if in_branch else ops.materialize(gather())
        return level + 1, *step(level, parent, masses, *state)

    def all_levels(turn: tf.Tensor, parent: tf.Tensor, *state: tf.Tensor) -> _State:
        """On an accelerator a turn of a loop costs several launches, so one turn takes them all."""
        top = nodes[layout.offsets[1] :][: layout.fanout]
        masses = tf.broadcast_to(top, [count, layout.fanout])
        masses.set_shape([*parent.shape, layout.fanout])
        chosen = step(0, parent, masses, *state)
        for level in range(1, layout.depth):
            parent = ops.materialize(chosen[0])
            rest = chosen[1:]
            chosen = step(level, parent, layout.children(nodes, level, parent), *rest)
        return turn + 1, *chosen

    body, turns = (one_level, layout.depth) if tuning.CURRENT.get().on_cpu else (all_levels, 1)
    start = (0, tf.zeros([count], tf.int32), *state)
    leaves = tf.while_loop(lambda turn, *_: turn < turns, body, start)[1]
    return tf.clip_by_value(leaves, 0, layout.capacity - 1)  # Matters only for a tree of no mass.
