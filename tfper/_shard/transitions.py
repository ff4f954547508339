"""Draws n-step transitions: two frames, and the discounted return between them."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfper._sampling.draws import Draw
from tfper._sampling.usable_steps import Spans, UsableSteps
from tfper._shard.shard import Shard
from tfper._xla import Count, kernels, ops


class Transitions(NamedTuple):
    """A batch of n-step transitions. The TD target is `returns + discounts * value(next_frame)`.

    Attributes:
      frame: The frames that were acted on, nested like the spec, `[B, ...]`.
      next_frame: The frames `steps` later, whose observations are to be bootstrapped from. They are
        zeros after a terminal whose last observation is not stored. Where tfper makes the boundary
        frames, a field of your own that those lack is None.
      returns: `[B, *reward.shape]`, the sum of `gamma**k * reward[k]` for `k < steps`. It is
        float32, or float64 for such rewards.
      discounts: `[B]`, `gamma**steps`, or 0 if the last of those steps is a terminal.
      steps: int32 `[B]`, from 1 to `n_step`. It is lower at an episode's end, at a break and at the
        newest frame.
    """

    frame: Any
    next_frame: Any
    returns: tf.Tensor
    discounts: tf.Tensor
    steps: tf.Tensor


def note_n_step(batch: Transitions, n_step: Any) -> None:
    """Lets `known_n_step` tell, while a graph is traced, what `batch.steps` shows only later."""
    if isinstance(n_step, int) and not tf.executing_eagerly():
        batch.steps.tfper_n_step = n_step


def known_n_step(batch: Transitions) -> int | None:
    return getattr(batch.steps, "tfper_n_step", None)


class Request(NamedTuple):
    """What a program is compiled for. Fields are named by their indices, or None for all."""

    most: int
    """The largest `n_step`."""
    reward: int
    fields: tuple[int, ...] | None
    next_fields: tuple[int, ...] | None


def draw_transitions(
    shard: Shard, replica: Any, count: Count | None, count_masked: bool, index: int, **options: Any
) -> tuple[tuple[Transitions, Draw], tf.Tensor]:
    """Like `Shard.sample`, for transitions. Their frames are flat lists of fields."""

    def choose() -> tuple[tf.Tensor, tf.Tensor, Draw]:
        draw = shard.samplers[index].draw(shard.ring(), replica, count, None, count_masked)
        return tf.reshape(draw.slots, [-1]), draw.found, draw

    batch, draw = _gather(shard, index, 1 if count is None else count.computed, choose, **options)
    if count is None:
        batch = ops.map_leaves(lambda x: x[0], batch)
    return (batch, draw), draw.summary()


def read_transitions(shard: Shard, keys: tf.Tensor, index: int, **options: Any) -> tuple[Any, Any]:
    """Returns the transitions that start at `keys`, and which of those are usable steps."""

    def choose() -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        usable = shard.is_drawable(keys, index)
        return shard.ring().locate(keys)[0], usable, usable

    return _gather(shard, index, keys.shape.num_elements(), choose, **options)


def _gather(
    shard: Shard, index: int, rows: Any, choose: Any, n_step: Any, gamma: Any, request: Request
) -> tuple[Transitions, Any]:
    """`choose` returns the slots to start at, which of them are valid, and the second result."""
    rule = shard.samplers[index].window_rule
    assert isinstance(rule, UsableSteps)

    def follow() -> tuple[Any, ...]:
        (slots, valid, result), ring = choose(), shard.ring()
        steps, is_terminal, has_next = rule.spans(ring, slots, n_step, request.most)
        spans = Spans(tf.where(valid, steps, 0), is_terminal | ~valid, has_next & valid)
        between, always = ring.later(slots, tf.range(request.most)[:, None]), tf.constant(True)
        indices = request.reward, shard.options.discount_field
        frames = [i if i is None else shard.gather(ring, between, always, [i])[i] for i in indices]
        return slots, valid, result, spans, *_returns(frames[0], frames[1], spans, gamma)

    slots, valid, result, spans, returns, discounts = kernels.merged(rows, follow)
    ring = shard.ring()
    frame = shard.gather(ring, slots, valid, request.fields)
    later = shard.gather(ring, ring.later(slots, spans.steps), spans.has_next, request.next_fields)
    return Transitions(frame, later, returns, discounts, spans.steps), result


def _returns(rewards: tf.Tensor, discounts: Any, spans: Spans, gamma: tf.Tensor) -> tuple[Any, Any]:
    """Returns the discounted sum of each span's rewards, and the discount of what follows it.

    `rewards` and a `Trajectory`'s `discounts` are `[most, B, ...]`. Past a span they are unused.
    """
    taken = tf.range(rewards.shape[0])[:, None] < spans.steps
    factors = gamma
    if discounts is not None:
        factors *= tf.cast(tf.reshape(discounts, tf.shape(taken)), gamma.dtype)
    expand = (..., *[None] * (rewards.shape.rank - 2))
    steps = tf.where(taken[expand], tf.cast(rewards, gamma.dtype), 0), tf.where(taken, factors, 1)
    total, product = ops.fold_rows(lambda a, b: (a[0] + a[1][expand] * b[0], a[1] * b[1]), steps)
    return total, tf.where(spans.is_terminal, tf.zeros_like(gamma), product)
