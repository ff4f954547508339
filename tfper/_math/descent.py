"""Descents of a sum tree. Each is one loop that moves the whole batch down a level at a time."""

import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfper._math import levels
from tfper._xla import ops

# Maps (level, parent, its children, *state) to (chosen child, *state).
_Step = Callable[..., tuple[tf.Tensor, ...]]


def find(layout: levels.Layout, nodes: tf.Tensor, prefix_sums: tf.Tensor) -> tf.Tensor:
    """Returns the leaf that owns each of a vector of prefix sums."""

    def step(
        _: tf.Tensor, parent: tf.Tensor, children: list[tf.Tensor], point: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        child = _choose(parent, children, point, _total(children))
        return child, point - _mass_before(child, children)

    return _descend(layout, nodes, tf.size(prefix_sums), step, prefix_sums)


def draw_independent(
    layout: levels.Layout, nodes: tf.Tensor, uniforms: tf.Tensor, *_: Any
) -> tf.Tensor:
    """Draws leaves in proportion to their mass, given `[depth, count]` uniform numbers.

    Each level has random bits of its own. One float32 has too few to address millions of leaves.
    """

    def step(level: tf.Tensor, parent: tf.Tensor, children: list[tf.Tensor]) -> tuple[tf.Tensor]:
        total = _total(children)
        return (_choose(parent, children, tf.gather(uniforms, level) * total, total),)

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
        children: list[tf.Tensor],
        low: tf.Tensor,
        high: tf.Tensor,
    ) -> tuple[tf.Tensor, ...]:
        low, high = tf.where(low > 0, low, 0), tf.where(high < 1, high, 1)
        total = _total(children)
        point = (low + tf.gather(uniforms, level) * (high - low)) * total
        child = _choose(parent, children, point, high * total)
        # Differences of the smallest masses would be flushed to zero.
        scale = tf.where(total < 2.0**-64, tf.constant(2.0**64, total.dtype), 1)
        before, mass = _mass_before(child, children) * scale, _mass_of(child, children) * scale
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
    def body(level: tf.Tensor, parent: tf.Tensor, *state: tf.Tensor) -> tuple[tf.Tensor, ...]:
        children = ops.materialize_gathered(layout.children(nodes, level, parent))
        return level + 1, *step(level, parent, tf.unstack(children, axis=1), *state)

    start = (0, tf.zeros([count], tf.int32), *state)
    leaves = tf.while_loop(lambda level, *_: level < layout.depth, body, start)[1]
    return tf.clip_by_value(leaves, 0, layout.capacity - 1)  # Matters only for a tree of no mass.


def _choose(
    parent: tf.Tensor, children: list[tf.Tensor], point: tf.Tensor, limit: tf.Tensor
) -> tf.Tensor:
    """Returns the child that owns `point`, which is first forced into `[0, limit)`.

    With `limit` at most the total, the chosen child's running sum is above the point and the one
    before it is not. The two sums differ, so that child is not zero.
    """
    # Non-negative floats are ordered like their bits, and integers have no NaN to get past a bound.
    bits = tf.int64 if point.dtype == tf.float64 else tf.int32
    bounded = tf.maximum(tf.minimum(tf.bitcast(point, bits), tf.bitcast(limit, bits) - 1), 0)
    point = tf.bitcast(bounded, point.dtype)
    passed = [tf.cast(edge <= point, tf.int32) for edge in itertools.accumulate(children[:-1])]
    return ops.materialize(sum(passed, parent * levels.FANOUT))


def _total(children: list[tf.Tensor]) -> tf.Tensor:
    return sum(children[1:], children[0])


def _mass_before(child: tf.Tensor, children: list[tf.Tensor]) -> tf.Tensor:
    place = child & (levels.FANOUT - 1)
    return _total([tf.where(k < place, mass, 0) for k, mass in enumerate(children[:-1])])


def _mass_of(child: tf.Tensor, children: list[tf.Tensor]) -> tf.Tensor:
    place = child & (levels.FANOUT - 1)
    return _total([tf.where(tf.equal(k, place), mass, 0) for k, mass in enumerate(children)])
