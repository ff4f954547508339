"""Slots, keys and ids of a ring of frames.

An add fills one slot per environment, side by side. With 2 environments, length 3, and 4 adds:

    slot   0  1 | 2  3 | 4  5
    id     3  3 | 1  1 | 2  2      adds before this frame's, since the last clear
    key    6  7 | 2  3 | 4  5      frames before this one, ever
    age    1  0 | 5  4 | 3  2      frames after this one
                  ^ head

All three follow from two counters, so nothing is stored per frame. Slots and ages are int32.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfper._xla.arrays import Rows

NO_KEY = -1

_CHUNK = 4096
"""Work on every slot is done this many at a time, so that it needs no second array."""


@dataclasses.dataclass(frozen=True)
class Ring:
    """A ring at one moment: `adds` since the last clear, whose first frame had `first_key`."""

    environments: int
    length: int
    adds: tf.Tensor
    first_key: tf.Tensor

    @property
    def capacity(self) -> int:
        return self.environments * self.length

    @property
    def size(self) -> tf.Tensor:
        """The number of stored frames."""
        return tf.cast(tf.minimum(self.adds, self.length), tf.int32) * self.environments

    @property
    def extent(self) -> tf.Tensor:
        """No frame lies in this slot or beyond it."""
        return tf.cast(self.longest, tf.int32) * self.environments

    @property
    def lengths(self) -> tf.Tensor:
        """The number of frames that each environment holds, as int64."""
        return tf.minimum(self.adds_of(tf.range(self.environments)), self.length)

    @property
    def longest(self) -> tf.Tensor:
        """The most frames that an environment holds."""
        return tf.minimum(self.adds, self.length)

    @property
    def next_key(self) -> tf.Tensor:
        """No key so far is this large."""
        return self.first_key + self.adds * self.environments

    @property
    def head(self) -> tf.Tensor:
        """The first slot that the next add fills."""
        return tf.cast(tf.truncatemod(self.adds, self.length), tf.int32) * self.environments

    def adds_of(self, environments: tf.Tensor) -> tf.Tensor:
        return tf.fill(tf.shape(environments), self.adds)

    def longer(self, steps: int) -> "Ring":
        """The ring that the same adds would have filled, had it room for `steps` more."""
        return dataclasses.replace(self, length=self.length + steps)

    def slots_in(self, other: "Ring", slots: tf.Tensor) -> tf.Tensor:
        """Where the frames at `slots` lie in a longer ring."""
        return other._ages(self._ages(slots))

    def later(self, slots: tf.Tensor, steps: tf.Tensor) -> tf.Tensor:
        """The slots of the same environments, `steps` (at most `length`) adds later."""
        return self._wrap(slots + (steps - self.length) * self.environments)

    def earlier(self, slots: tf.Tensor, steps: tf.Tensor) -> tf.Tensor:
        return self._wrap(slots - steps * self.environments)

    def environments_of(self, slots: tf.Tensor) -> tf.Tensor:
        return tf.truncatemod(slots, self.environments)

    def newest(self, environments: tf.Tensor) -> tf.Tensor:
        """The slot that each of these environments has filled last."""
        return self._ages(self.environments - 1 - environments)

    def holds(self, slots: tf.Tensor) -> tf.Tensor:
        return slots < self.size

    def has_followers(self, slots: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        """Whether the environment of each stored frame has added `count` frames since."""
        return self._ages(slots) >= count * self.environments

    def keys(self, slots: tf.Tensor) -> tf.Tensor:
        return self.next_key - 1 - tf.cast(self._ages(slots), tf.int64)

    def ids(self, slots: tf.Tensor) -> tf.Tensor:
        steps_ago = tf.truncatediv(self._ages(slots), self.environments)
        return self.adds - 1 - tf.cast(steps_ago, tf.int64)

    def locate(self, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each key's slot, and whether its frame is stored. Every slot is in range."""
        live = (keys < self.next_key) & (keys >= self.next_key - tf.cast(self.size, tf.int64))
        return self._ages(tf.where(live, tf.cast(self.next_key - 1 - keys, tf.int32), 0)), live

    def from_oldest(
        self, offsets: tf.Tensor, lanes: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns `[lanes, offsets]` keys and ids, counted from the oldest frames. None is all."""
        lanes = tf.range(self.environments) if lanes is None else lanes
        ids = tf.maximum(self.adds_of(lanes) - self.length, 0)[:, None] + offsets
        return self.first_key + ids * self.environments + tf.cast(lanes, tf.int64)[:, None], ids

    def fold(
        self,
        step: Callable[[Rows, Any], Any],
        state: Any,
        done: Callable[[Any], tf.Tensor] = lambda _: False,
    ) -> Any:
        """Runs `state = step(slots, state)` on chunks of consecutive slots, over all frames.

        The last chunk may overlap the one before it. The slots they share are then not `used`.
        """
        width = min(_CHUNK, self.capacity)

        def body(start: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
            slots = tf.minimum(start, self.capacity - width) + tf.range(width)
            return start + width, step(Rows(slots, slots >= start), state)

        def unfinished(start: tf.Tensor, state: Any) -> tf.Tensor:
            return (start < self.extent) & tf.logical_not(done(state))

        return tf.while_loop(unfinished, body, (0, state))[1]

    def _ages(self, slots: tf.Tensor) -> tf.Tensor:
        """Maps slots to ages, and is its own inverse."""
        return self._wrap(self.head - 1 - slots)

    def _wrap(self, slots: tf.Tensor) -> tf.Tensor:
        return tf.where(slots < 0, slots + self.capacity, slots)
