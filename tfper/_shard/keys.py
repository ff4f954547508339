"""The programs that follow keys along their episodes, and that export or change their frames."""

import tensorflow as tf

from tfper._episodes import flags as f
from tfper._episodes import resets
from tfper._episodes.streams import NextStep
from tfper._inputs import packing
from tfper._shard.blocks import Block
from tfper._shard.shard import Shard
from tfper._writing import NO_KEY, Ring
from tfper._xla import Rows, kernels, scatters


def shift(shard: Shard, keys: tf.Tensor, steps: tf.Tensor) -> tf.Tensor:
    """Returns the keys `steps` frames on in the same unbroken episode, or -1."""
    ring = shard.ring()
    slots, live = ring.locate(keys)
    steps = tf.clip_by_value(steps, -ring.length, ring.length)
    distance = tf.cast(tf.abs(steps), tf.int32)
    forwards = steps > 0
    reached = _count_frames(shard, ring, slots, tf.where(live, distance, 0), forwards)
    later = ring.generations.keys(ring.generations.numbers(keys) + steps * ring.num_environments)
    return tf.where(live & tf.equal(reached, distance), later, NO_KEY)


def steps_left(shard: Shard, keys: tf.Tensor, limit: tf.Tensor) -> tf.Tensor:
    """Returns how many frames of its episode are stored after each key, up to `limit`."""
    ring = shard.ring()
    slots, live = ring.locate(keys)
    limit = tf.cast(tf.clip_by_value(limit, 0, ring.length), tf.int32)
    return _count_frames(shard, ring, slots, tf.where(live, limit, 0), tf.ones_like(live))


def _count_frames(
    shard: Shard, ring: Ring, slots: tf.Tensor, limit: tf.Tensor, forwards: tf.Tensor
) -> tf.Tensor:
    """Counts the frames of each slot's episode that are stored after it, or before it."""
    neighbors = ring.neighbors(slots)
    limit = tf.clip_by_value(tf.where(forwards, neighbors.after, neighbors.before), 0, limit)
    episodes = shard.episodes
    if episodes is None:
        return limit
    rows = slots.shape.num_elements()
    return kernels.merged(rows, lambda: episodes.run_lengths(ring, slots, limit, forwards))


def is_boundary(shard: Shard, keys: tf.Tensor) -> tf.Tensor:
    """Whether each frame may be a boundary frame. Without flags, the frame before must tell."""
    ring = shard.ring()
    slots = ring.locate(keys).slots
    if shard.episodes:
        return f.has(shard.episodes.stored.read(slots), f.BOUNDARY)
    stream = NextStep(shard.options)
    before = shard.storage.read(ring, ring.earlier(slots, 1), tf.constant(True), stream.fields)
    has_ended = stream.ends(before).is_end
    is_oldest = tf.equal(ring.neighbors(slots).before, 0)
    return tf.where(is_oldest, resets.may_be_reset_step(ring.ids(slots), is_oldest), has_ended)


def is_start(shard: Shard, keys: tf.Tensor) -> tf.Tensor:
    """Whether each frame begins an episode or follows a break. The buffer must follow episodes."""
    assert shard.episodes is not None
    slots = shard.ring().locate(keys).slots
    return f.has(shard.episodes.stored.read(slots), f.START)


def update_frames(shard: Shard, keys: tf.Tensor, values: dict[int, tf.Tensor]) -> None:
    """Overwrites some fields of the live keys. Of duplicates the last wins."""
    slots, live = shard.ring().locate(keys)
    shard.storage.update(Rows(slots, live & _is_last(tf.where(live, slots, -1))), values)
    shard.edits.add(1)
    stale = tf.reduce_sum(tf.cast(~live & tf.not_equal(keys, NO_KEY), tf.int32))
    shard.sampler.priorities.irregular.add(tf.stack([stale, 0, 0]))


def _is_last(values: tf.Tensor) -> tf.Tensor:
    """Whether no later element equals each one. `top_k` keeps equal ones in their order."""
    ordered, order = tf.math.top_k(values, tf.size(values))
    is_last = tf.pad(tf.not_equal(ordered[:-1], ordered[1:]), [[0, 1]], constant_values=True)
    return scatters.scatter(tf.zeros_like(values), order, tf.cast(is_last, tf.int32)) > 0


def export(
    shard: Shard, keys: tf.Tensor, kept: int, samplers: dict[int, int]
) -> tuple[Block, tf.Tensor]:
    """Returns the fields, priorities and `kept` episode flags of `keys`, and which are live.

    `samplers` maps the indices of the target's samplers to those of the same names here.
    """
    ring = shard.ring()
    slots, live = ring.locate(keys)
    flags = shard.episodes.stored.read(slots) if shard.episodes else tf.zeros_like(slots)
    block = Block(
        inputs=packing.unpacked(shard.gather(ring, slots, tf.constant(True))),
        priorities={target: shard.priorities(keys, own) for target, own in samplers.items()},
        known_flags=tf.cast(flags, tf.int32) & kept,
    )
    return block, live
