"""Draws n-step transitions: two frames, and the discounted return between them."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfper._math import returns
from tfper._sampling.draws import Draw
from tfper._sampling.usable_steps import Spans, UsableSteps
from tfper._shard.shard import Drawn, Shard
from tfper._types import Nest, Size, TensorLike
from tfper._writing import Ring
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

    frame: Nest
    next_frame: Nest
    returns: tf.Tensor
    discounts: tf.Tensor
    steps: tf.Tensor


def note_n_step(batch: Transitions, n_step: TensorLike) -> None:
    """Lets `known_n_step` tell, while a graph is traced, what `batch.steps` shows only later."""
    if isinstance(n_step, int) and not tf.executing_eagerly():
        batch.steps.tfper_n_step = n_step


def known_n_step(batch: Transitions) -> int | None:
    return getattr(batch.steps, "tfper_n_step", None)


class Request(NamedTuple):
    """The transitions that a caller wants. Fields are named by their indices, or None for all."""

    n_step: Size
    gamma: tf.Tensor
    max_n_step: int
    """The largest `n_step`, for which the program is compiled."""
    reward: int
    fields: tuple[int, ...] | None
    next_fields: tuple[int, ...] | None


class _Starts(NamedTuple):
    """The first frames of some transitions."""

    slots: tf.Tensor
    is_valid: tf.Tensor
    """One bool for all rows, or one for each. The other rows become zeros."""
    draw: Draw | None = None
    """The draw that has chosen them, if they were drawn."""


def draw_transitions(
    shard: Shard,
    replica: Size,
    count: Count | None,
    count_masked: bool,
    index: int,
    request: Request,
) -> tuple[Drawn, tf.Tensor]:
    """Like `Shard.sample`, for transitions. Their frames are flat lists of fields."""

    def choose() -> _Starts:
        draw = shard.samplers[index].draw(shard.ring(), replica, count, None, count_masked)
        return _Starts(tf.reshape(draw.slots, [-1]), draw.found, draw)

    batch, starts = _gather(shard, index, 1 if count is None else count.computed, choose, request)
    if count is None:
        batch = ops.map_leaves(lambda x: x[0], batch)
    assert starts.draw
    return Drawn(batch, starts.draw), starts.draw.summary()


def read_transitions(
    shard: Shard, keys: tf.Tensor, index: int, request: Request
) -> tuple[Transitions, tf.Tensor]:
    """Returns the transitions that start at `keys`, and which of those are usable steps."""

    def choose() -> _Starts:
        is_usable = shard.is_drawable(keys, index)
        return _Starts(shard.ring().locate(keys).slots, is_usable)

    batch, starts = _gather(shard, index, keys.shape.num_elements(), choose, request)
    return batch, starts.is_valid


def _gather(
    shard: Shard, index: int, rows: Size | None, choose: Callable[[], _Starts], request: Request
) -> tuple[Transitions, _Starts]:
    """Returns the transitions that begin where `choose` says. It calls that in a merged kernel."""
    rule = shard.samplers[index].window_rule
    assert isinstance(rule, UsableSteps)

    def follow() -> tuple[_Starts, Spans, returns.Discounted]:
        starts = choose()
        ring = shard.ring()
        spans = rule.spans(ring, starts.slots, request.n_step, request.max_n_step)
        spans = Spans(
            steps=tf.where(starts.is_valid, spans.steps, 0),
            is_terminal=spans.is_terminal | ~starts.is_valid,
            has_next=spans.has_next & starts.is_valid,
        )
        return starts, spans, _discounted(shard, ring, starts.slots, spans, request)

    starts, spans, discounted = kernels.merged(rows, follow)
    ring = shard.ring()
    frame = shard.gather(ring, starts.slots, starts.is_valid, request.fields)
    next_slots = ring.later(starts.slots, spans.steps)
    next_frame = shard.gather(ring, next_slots, spans.has_next, request.next_fields)
    batch = Transitions(frame, next_frame, discounted.returns, discounted.discounts, spans.steps)
    return batch, starts


def _discounted(
    shard: Shard, ring: Ring, slots: tf.Tensor, spans: Spans, request: Request
) -> returns.Discounted:
    """Returns the discounted sum of each span's rewards, and the discount of what follows it."""
    gamma = request.gamma
    times = tf.range(request.max_n_step)[:, None]
    between = ring.later(slots, times)

    def read(field: int) -> tf.Tensor:
        """Returns `[max_n_step, B, ...]` values, of which those past a span are not used."""
        values = shard.gather(ring, between, tf.constant(True), [field])[field]
        return tf.cast(values, gamma.dtype)

    rewards = read(request.reward)
    is_in_span = times < spans.steps
    factors = gamma
    if shard.options.discount_field is not None:  # A `Trajectory` has a discount of its own.
        factors *= tf.reshape(read(shard.options.discount_field), tf.shape(is_in_span))
    rewards = ops.where_rows(is_in_span, rewards, tf.zeros_like(rewards))
    joined = returns.of_steps(rewards, tf.where(is_in_span, factors, 1))
    discounts = tf.where(spans.is_terminal, tf.zeros_like(gamma), joined.discounts)
    return joined._replace(discounts=discounts)
