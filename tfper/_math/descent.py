"""Descents of a sum tree. Each is one loop that moves the whole batch down a level at a time."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfper._math import children, levels
from tfper._math.children import Children
from tfper._xla import ops, tuning

# Maps (level, parent, its children, *state) to (chosen child, *state).
_Step = Callable[..., tuple[tf.Tensor, ...]]


def find(layout: levels.Layout, nodes: tf.Tensor, prefix_sums: tf.Tensor) -> tf.Tensor:
    """Returns the leaf that owns each of a vector of prefix sums."""

    def step(
        _: tf.Tensor, parent: tf.Tensor, masses: Children, point: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        child = masses.choose(parent, point, masses.total)
        return child, point - masses.span(child)[0]

    return _descend(layout, nodes, tf.size(prefix_sums), step, prefix_sums)


def draw_independent(
    layout: levels.Layout, nodes: tf.Tensor, uniforms: tf.Tensor, *_: Any
) -> tf.Tensor:
    """Draws leaves in proportion to their mass, given `[depth, count]` uniform numbers.

    Each level has random bits of its own. One float32 has too few to address millions of leaves.
    """

    def step(level: tf.Tensor, parent: tf.Tensor, masses: Children) -> tuple[tf.Tensor]:
        total = masses.total
        return (masses.choose(parent, tf.gather(uniforms, level) * total, total),)

    return _descend(layout, nodes, tf.shape(uniforms)[1], step)


def draw_stratified(
    layout: levels.Layout,
    nodes: tf.Tensor,
    uniforms: tf.Tensor,
    strata: tf.Tensor,
    count: int | tf.Tensor,
) -> tf.Tensor:
    """Like `draw_independent`, but row `i` draws from part `strata[i]` of `count` equal ones.

    A row carries not a point but its stratum, as fractions `[low, high)` of its current node. It
    picks a child with a fresh point in that interval, and then keeps the interval's overlap with
    the child. So no random bits run out, and neighbouring strata share their edge at each level.
    """

    def step(
        level: tf.Tensor,
        parent: tf.Tensor,
        masses: Children,
        low: tf.Tensor,
        high: tf.Tensor,
    ) -> tuple[tf.Tensor, ...]:
        low, high = tf.where(low > 0, low, 0), tf.where(high < 1, high, 1)
        total = masses.total
        point = (low + tf.gather(uniforms, level) * (high - low)) * total
        child = masses.choose(parent, point, high * total)
        # Differences of the smallest masses would be flushed to zero.
        scale = tf.where(total < 2.0**-64, tf.constant(2.0**64, total.dtype), 1)
        before, mass = (part * scale for part in masses.span(child))
        total *= scale
        # An interval that is open at the top must stay so, however the sums were rounded.
        high = tf.where(high < 1, high * total - before, mass)
        return child, (low * total - before) / mass, high / mass

    # XLA turns a division by a constant into this product, and the draws must not depend on that.
    width = 1 / tf.cast(count, nodes.dtype)
    low, high = (tf.cast(edges, nodes.dtype) * width for edges in (strata, strata + 1))
    return _descend(
        layout, nodes, tf.size(strata), step, low, tf.where(strata < count - 1, high, 1)
    )


def _descend(
    layout: levels.Layout, nodes: tf.Tensor, count: tf.Tensor, step: _Step, *state: tf.Tensor
) -> tf.Tensor:
    # On an accelerator a turn of a loop costs several launches, so one turn takes all its levels.
    at_once = 1 if tuning.CURRENT.get().on_cpu else layout.depth

    def body(turn: tf.Tensor, parent: tf.Tensor, *state: tf.Tensor) -> tuple[tf.Tensor, ...]:
        for level in [turn] if at_once == 1 else range(at_once):
            masses = ops.materialize_gathered(layout.children(nodes, level, parent))
            parent, *state = step(level, parent, children.of(masses), *state)  # type: ignore[assignment]
        return turn + 1, parent, *state

    start = (0, tf.zeros([count], tf.int32), *state)
    leaves = tf.while_loop(lambda turn, *_: turn < layout.depth // at_once, body, start)[1]
    return tf.clip_by_value(leaves, 0, layout.capacity - 1)  # Matters only for a tree of no mass.
