"""Feeds the frames of one buffer to another."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tfper._buffer.adding import Adder, Feed
from tfper._buffer.shard import Shard
from tfper._episodes import marks
from tfper._inputs import checks, parcels
from tfper._inputs.fields import Fields
from tfper._inputs.options import Options
from tfper._state.placement import Arguments, Placement
from tfper._xla import sessions

OVERWRITTEN = (
    "The source lost frames while they were being copied. Pause its writers for copy_from."
)


class Source(NamedTuple):
    """The frames of another buffer."""

    fields: Fields
    batch_size: int
    lengths: tf.Tensor
    """How many frames each environment holds, as int32."""
    take: Callable[[Any, int], Arguments]
    """As in a `Feed`, counted from each environment's oldest frame."""
    broken_off: tf.Tensor | None = None
    """The environments whose next frame will not follow from their newest."""


def open_shard(source: Placement[Shard], target: Options) -> Source:
    options = source.owner.options
    counters, broken_off = source.run(Shard.counters), source.run(Shard.broken_off)
    ring = source.owner.writer.ring(counters)
    # A reset step is known by the end before it, which the oldest frame has lost.
    # If the source has not marked it, any such frame may be one, and must start no window.
    marked = options.follows_episodes and options.autoreset == target.autoreset
    kept = marks.BREAK | (marks.BOUNDARY if marked else 0)
    suspect = not marked and target.autoreset == "next_step"

    def take(start: Any, room: int) -> Arguments:
        offsets = tf.cast(start + tf.range(room), tf.int64)
        keys, ids = ring.from_oldest(offsets)
        part, live = source.run(Shard.export, keys=keys, kept=kept)
        if suspect:
            has_lost_its_past = tf.equal(offsets, 0) & (ids > 0)
            part["hints"] = marks.bit(has_lost_its_past, marks.BOUNDARY) | part.get("hints", 0)
        with checks.require(
            tf.reduce_all(live | (offsets >= ring.lengths[:, None])),
            OVERWRITTEN,
        ):
            part = tf.nest.map_structure(tf.identity, part)
        return {"parcel": parcels.of_tensors(part.pop("values")), **part}

    lengths = tf.cast(ring.lengths, tf.int32)
    return Source(options.fields, options.batch_size, lengths, take, broken_off)


def copy(source: Source, adder: Adder, target: Options) -> Any:
    """Adds all frames of `source`, after a break."""

    def take(start: Any, room: int) -> Arguments:
        part = source.take(start, room)
        is_oldest = tf.broadcast_to(tf.equal(start + tf.range(room), 0), [source.batch_size, room])
        return {**part, "hints": marks.bit(is_oldest, marks.BREAK) | part.get("hints", 0)}

    with _require_fit(source, target) as lengths:
        done = adder.load(Feed(source.batch_size, lengths, take))
    if source.broken_off is None or not target.follows_episodes:
        return sessions.after(done)
    with tf.control_dependencies([done]):
        ended = source.broken_off & (lengths > 0)
        return adder.end_episodes(tf.where(ended, tf.range(source.batch_size), -1))


@contextlib.contextmanager
def _require_fit(source: Source, target: Options) -> Iterator[tf.Tensor]:
    """Yields the lengths to copy. XLA cannot refuse uneven ones, and so gets zeros."""
    if source.fields != target.fields:
        raise ValueError(
            f"source has the data_spec {source.fields.describe()}, but this buffer has "
            f"{target.fields.describe()}. Convert its frames, and pass them to add_sequence."
        )
    if source.batch_size != target.batch_size:
        raise ValueError(
            f"source has a batch_size of {source.batch_size}, but this buffer has "
            f"{target.batch_size}. Build them alike, or use keys, read and add_sequence."
        )
    fits = tf.reduce_all(tf.equal(source.lengths, source.lengths[0])) | (not target.lockstep)
    message = "source has environments of unequal length. Copy it to a buffer with lockstep=False."
    with checks.require(fits, message):
        yield source.lengths * tf.cast(fits, tf.int32)
