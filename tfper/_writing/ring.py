"""Slots, keys and ids of a ring of frames.

The environments' frames lie side by side. With 2 environments, length 3, and 4 adds to each:

    slot   0  1 | 2  3 | 4  5
    id     3  3 | 1  1 | 2  2      adds before this frame's, since the last clear
    key    6  7 | 2  3 | 4  5      frames before this one, ever
    age    1  0 | 5  4 | 3  2      frames after this one
                  ^ head

All three follow from two counters, so nothing is stored per frame. Slots and ages are int32. After
some restores a key also has an offset, which `generations.py` explains. A frame's "number" is its
key without that offset.

Where environments go at their own pace, each has its own count of adds. Its frames then have the
slots, ids, keys and ages that they would have if all environments had made that many.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import tensorflow as tf

from tfper._types import Nest
from tfper._writing.generations import Generations
from tfper._xla import Rows

NO_KEY = -1

_BLOCK = 4096
"""Work on every slot is done this many at a time, so that it needs no second array."""


class Neighbors(NamedTuple):
    """How many frames of its environment are stored before each frame, and after it."""

    before: tf.Tensor
    after: tf.Tensor


class Located(NamedTuple):
    """Where the frames of some keys lie."""

    slots: tf.Tensor
    """Each is in range, even that of a frame that is not stored."""
    live: tf.Tensor
    """Whether each frame is stored."""


class KeysAndIds(NamedTuple):
    keys: tf.Tensor
    ids: tf.Tensor


@dataclasses.dataclass(frozen=True)
class Ring:
    """A ring at one moment.

    `adds` counts the frames that an environment has added since the last clear, and `first_key` is
    the first number after that clear. In lockstep `adds` is a scalar, and otherwise a vector.
    """

    num_environments: int
    length: int
    adds: tf.Tensor
    first_key: tf.Tensor
    generations: Generations

    def adds_of(self, environments: tf.Tensor) -> tf.Tensor:
        """Returns each environment's count of adds, or one scalar if they all have the same."""
        return tf.gather(self.adds, environments) if self.adds.shape.rank else self.adds

    @property
    def size(self) -> tf.Tensor:
        """The number of stored frames, as int32."""
        if not self.adds.shape.rank:
            return self._slots_filled(self.adds)
        return tf.cast(tf.reduce_sum(self.lengths), tf.int32)

    @property
    def capacity(self) -> int:
        return self.num_environments * self.length

    @property
    def lengths(self) -> tf.Tensor:
        """The number of frames that each environment holds, as int64."""
        return tf.broadcast_to(tf.minimum(self.adds, self.length), [self.num_environments])

    @property
    def longest(self) -> tf.Tensor:
        """The most frames that an environment holds."""
        return tf.minimum(tf.reduce_max(self.adds), self.length)

    @property
    def next_numbers(self) -> tf.Tensor:
        """The number of each environment's next frame."""
        return self._number_after(self.adds) + tf.range(self.num_environments, dtype=tf.int64)

    def lengthened(self, steps: int) -> Self:
        """Returns the ring that the same adds would have filled, were it longer by `steps`."""
        return dataclasses.replace(self, length=self.length + steps)

    def slots_in(self, longer: "Ring", slots: tf.Tensor) -> tf.Tensor:
        """Returns the slots that a `lengthened` ring gives to the frames that lie at `slots` here.

        A frame has the same age in both rings.
        """
        adds = self._adds_at(slots)
        return longer._slots_of_ages(self._ages(slots, adds), adds)

    def later(self, slots: tf.Tensor, steps: tf.Tensor | int) -> tf.Tensor:
        """Returns the slots of the same environments, `steps` (at most `length`) adds later."""
        return self._wrap(slots + (steps - self.length) * self.num_environments)

    def earlier(self, slots: tf.Tensor, steps: tf.Tensor | int) -> tf.Tensor:
        """Returns the slots of the same environments, `steps` (at most `length`) adds earlier."""
        return self._wrap(slots - steps * self.num_environments)

    def environments_of(self, slots: tf.Tensor) -> tf.Tensor:
        return tf.truncatemod(slots, self.num_environments)

    def head(self, adds: tf.Tensor) -> tf.Tensor:
        """Returns the slot that the first environment fills next, after this many adds."""
        return tf.cast(tf.truncatemod(adds, self.length), tf.int32) * self.num_environments

    def newest(self, environments: tf.Tensor) -> tf.Tensor:
        """Returns the slot that each of these environments has filled last."""
        ages = self.num_environments - 1 - environments
        return self._slots_of_ages(ages, self.adds_of(environments))

    def holds(self, slots: tf.Tensor) -> tf.Tensor:
        """Whether each slot holds a frame."""
        return slots < self._slots_filled(self._adds_at(slots))

    def has_followers(self, slots: tf.Tensor, count: tf.Tensor | int) -> tf.Tensor:
        """Whether the environment of each stored frame has added `count` frames since."""
        return self._ages(slots, self._adds_at(slots)) >= count * self.num_environments

    def neighbors(self, slots: tf.Tensor) -> Neighbors:
        adds = self._adds_at(slots)
        after = tf.truncatediv(self._ages(slots, adds), self.num_environments)
        before = tf.cast(tf.minimum(adds, self.length), tf.int32) - 1 - after
        return Neighbors(before, after)

    def keys(self, slots: tf.Tensor) -> tf.Tensor:
        adds = self._adds_at(slots)
        ages = tf.cast(self._ages(slots, adds), tf.int64)
        return self.generations.keys(self._number_after(adds) - 1 - ages)

    def ids(self, slots: tf.Tensor) -> tf.Tensor:
        adds = self._adds_at(slots)
        steps_ago = tf.truncatediv(self._ages(slots, adds), self.num_environments)
        return adds - 1 - tf.cast(steps_ago, tf.int64)

    def locate(self, keys: tf.Tensor) -> Located:
        keys = self.generations.numbers(keys)
        offsets = tf.maximum(keys, self.first_key) - self.first_key
        adds = self.adds_of(tf.cast(tf.truncatemod(offsets, self.num_environments), tf.int32))
        end = self._number_after(adds)
        live = (keys < end) & (keys >= end - tf.cast(self._slots_filled(adds), tf.int64))
        ages = tf.where(live, tf.cast(end - 1 - keys, tf.int32), 0)
        return Located(self._slots_of_ages(ages, adds), live)

    def from_oldest(self, offsets: tf.Tensor, environments: tf.Tensor | None = None) -> KeysAndIds:
        """Returns the keys and ids of the frames that come `offsets` after the oldest ones.

        Both are `[environments, offsets]`. None stands for all environments.
        """
        environments = tf.range(self.num_environments) if environments is None else environments
        adds = tf.broadcast_to(self.adds_of(environments), tf.shape(environments))
        ids = tf.maximum(adds - self.length, 0)[:, None] + offsets
        numbers = self._number_after(ids) + tf.cast(environments, tf.int64)[:, None]
        return KeysAndIds(self.generations.keys(numbers), ids)

    def fold(
        self,
        step: Callable[[Rows, Nest], Nest],
        state: Nest,
        done: Callable[[Nest], tf.Tensor | bool] = lambda _: False,
    ) -> Nest:
        """Runs `state = step(slots, state)` on blocks of consecutive slots, over all frames.

        It stops early once `done(state)` is true. The last block may overlap the one before it.
        The slots that they share are then not `used`.
        """
        width = min(_BLOCK, self.capacity)

        def body(start: tf.Tensor, state: Nest) -> tuple[tf.Tensor, Nest]:
            slots = tf.minimum(start, self.capacity - width) + tf.range(width)
            return start + width, step(Rows(slots, slots >= start), state)

        def unfinished(start: tf.Tensor, state: Nest) -> tf.Tensor:
            return (start < self._slots_filled(self.longest)) & tf.logical_not(done(state))

        return tf.while_loop(unfinished, body, (0, state))[1]

    def _adds_at(self, slots: tf.Tensor) -> tf.Tensor:
        return self.adds_of(self.environments_of(slots))

    def _number_after(self, adds: tf.Tensor) -> tf.Tensor:
        """Returns the number that the first environment gives out next, after this many adds."""
        return self.first_key + adds * self.num_environments

    def _slots_filled(self, adds: tf.Tensor) -> tf.Tensor:
        """Returns how many slots hold frames once every environment has made this many adds."""
        return tf.cast(tf.minimum(adds, self.length), tf.int32) * self.num_environments

    def _ages(self, slots: tf.Tensor, adds: tf.Tensor) -> tf.Tensor:
        return self._wrap(self.head(adds) - 1 - slots)

    _slots_of_ages = _ages  # The function is its own inverse.

    def _wrap(self, slots: tf.Tensor) -> tf.Tensor:
        return tf.where(slots < 0, slots + self.capacity, slots)
