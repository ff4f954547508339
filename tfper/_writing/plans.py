"""The plan of one add: where its frames go, and how they follow one another."""

import dataclasses
import functools

import tensorflow as tf

from tfper._writing.ring import Ring
from tfper._xla import ops, scatters
from tfper._xla.arrays import Rows
from tfper._xla.variables import Cell


@dataclasses.dataclass(frozen=True)
class Plan:
    """One frame for every environment. Each of those is a lane of the add."""

    before: Ring
    after: Ring

    @property
    def lanes(self) -> tf.Tensor:
        """The environment of each lane."""
        return tf.range(self.before.environments)

    @property
    def size(self) -> int:
        """The number of frames."""
        return self.before.environments

    @property
    def steps(self) -> tf.Tensor:
        """How many frames each lane adds."""
        return tf.ones([self.before.environments], tf.int32)

    @property
    def real(self) -> tf.Tensor:
        """Which frames are added, if only to be overwritten by later ones. The rest is filler."""
        return tf.constant(True)

    @property
    def slots(self) -> Rows:
        return Rows.run(self.before.head, self.size)

    @property
    def opens_ring(self) -> tf.Tensor:
        """Whether each lane's first frame is its environment's first since the last clear."""
        return tf.equal(self.before.adds_of(self.lanes), 0)

    def back(self, steps: tf.Tensor | int) -> Rows:
        """For each frame, the slot that was filled `steps` (at most the length) adds before it."""
        return Rows.run(self.before.earlier(self.before.head, steps), self.size)

    def longer(self, steps: int) -> "Plan":
        """The same add, to a ring that has room for `steps` more."""
        return dataclasses.replace(
            self, before=self.before.longer(steps), after=self.after.longer(steps)
        )

    def load(self, cell: Cell) -> tf.Tensor:
        """Returns each lane's part of a variable that has an element for each environment."""
        return cell.read()

    def store(self, cell: Cell, values: tf.Tensor) -> None:
        """Sets that part to the value, among one for each frame, of the lane's last frame."""
        cell.assign(values)

    def firsts(self, values: tf.Tensor) -> tf.Tensor:
        """Of a value for each frame, returns that of each lane's first."""
        return values

    def previous(self, values: tf.Tensor, carried: tf.Tensor) -> tf.Tensor:
        """Gives each frame the value of the one before it. A lane's first frame gets `carried`."""
        return carried

    def since(self, flags: tf.Tensor, carried: tf.Tensor) -> tf.Tensor:
        """Counts the steps since the last flagged frame. A lane's count starts at `carried`."""
        return tf.where(flags, tf.zeros_like(carried), carried)


@dataclasses.dataclass(frozen=True)
class SequencePlan(Plan):
    """Up to `room` frames for each of some environments, lane after lane.

    Of a lane that is longer than the ring, only the frames that outlast the add are written.
    """

    environments: tf.Tensor
    counts: tf.Tensor
    room: int

    @property
    def lanes(self) -> tf.Tensor:
        return self.environments

    @property
    def size(self) -> int:
        return int(self.environments.shape[0]) * self.room

    @property
    def steps(self) -> tf.Tensor:
        return self.counts

    @property
    def real(self) -> tf.Tensor:
        return tf.reshape(tf.range(self.room) < self.counts[:, None], [-1])

    @functools.cached_property
    def slots(self) -> Rows:
        ring, times = self.before, tf.range(self.room)
        ahead = tf.truncatemod(times, ring.length) if self.room > ring.length else times
        slots = ring.later(ops.materialize(ring.newest(self.lanes))[:, None], ahead + 1)
        lasts = tf.reshape(times >= self.counts[:, None] - ring.length, [-1])
        return Rows(*map(ops.materialize, (tf.reshape(slots, [-1]), self.real & lasts)))

    @property
    def opens_ring(self) -> tf.Tensor:
        return super().opens_ring & (self.counts > 0)

    def back(self, steps: tf.Tensor | int) -> Rows:
        slots = self.slots
        return Rows(self.before.earlier(slots.indices, steps), slots.used)

    def load(self, cell: Cell) -> tf.Tensor:
        return tf.gather(cell.read(), self.lanes)

    def store(self, cell: Cell, values: tf.Tensor) -> None:
        lasts = tf.gather(values, tf.range(0, self.size, self.room) + self.counts - 1)
        cell.assign(scatters.scatter(cell.read(), self.lanes, lasts, self.counts > 0))

    def firsts(self, values: tf.Tensor) -> tf.Tensor:
        return values[:: self.room]

    def previous(self, values: tf.Tensor, carried: tf.Tensor) -> tf.Tensor:
        shape = values.shape.as_list()
        by_lane = tf.reshape(values, [self.size // self.room, self.room, *shape[1:]])
        return tf.reshape(tf.concat([carried[:, None], by_lane[:, :-1]], 1), shape)

    def since(self, flags: tf.Tensor, carried: tf.Tensor) -> tf.Tensor:
        times = tf.range(self.room)
        flagged = tf.where(tf.reshape(flags, [-1, self.room]), times, -1)
        for shift in (1 << doubling for doubling in range((self.room - 1).bit_length())):
            earlier = tf.pad(flagged[:, :-shift], [[0, 0], [shift, 0]], constant_values=-1)
            flagged = ops.materialize(tf.maximum(flagged, earlier))  # A running maximum.
        starts = tf.where(flagged < 0, -carried[:, None], tf.cast(flagged, carried.dtype))
        return tf.reshape(tf.cast(times, carried.dtype) - starts, [-1])
