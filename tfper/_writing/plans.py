"""The plan of one add: which slots its frames take, and how they follow one another.

An add has a row of frames for each environment that it names. A value "for each frame" is a flat
vector, row after row. With two rows of length 3, of which the second has only two steps:

    frame    a0 a1 a2 | b0 b1 --
    added     1  1  1 |  1  1  0
"""

import dataclasses
import functools
from typing import Self

import tensorflow as tf

from tfper._writing.ring import Ring
from tfper._xla import Rows, StateVariable, ops, scatters


@dataclasses.dataclass(frozen=True)
class Plan:
    """What the storage, the episode flags and the sampler need to know of an add.

    It has any number of frames for any of the environments. A row may be longer than the ring.
    """

    before: Ring
    after: Ring
    environments: tf.Tensor
    """The environment of each row."""
    steps: tf.Tensor
    """How many frames each row adds. The rest of it is padding."""
    row_length: int

    @property
    def size(self) -> int:
        """The number of frames, padding included."""
        return int(self.environments.shape[0]) * self.row_length

    @property
    def added(self) -> tf.Tensor:
        """Whether each frame is real and not padding. A later frame of the add may overwrite it."""
        return tf.reshape(tf.range(self.row_length) < self.steps[:, None], [-1])

    @property
    def fills_empty(self) -> tf.Tensor:
        """Whether each row adds frames to an environment that holds none."""
        return tf.equal(self.before.adds_of(self.environments), 0) & (self.steps > 0)

    def lengthened(self, steps: int) -> Self:
        """Returns the plan of the same add, to a ring that is longer by `steps`."""
        before = self.before.lengthened(steps)
        after = self.after.lengthened(steps)
        return dataclasses.replace(self, before=before, after=after)

    @functools.cached_property
    def slots(self) -> Rows:
        """The slot of each frame. Only those of frames that outlast the add are `used`."""
        ring = self.before
        times = tf.range(self.row_length)
        ahead = tf.truncatemod(times, ring.length) if self.row_length > ring.length else times
        newest = ops.materialize_on_cpu(ring.newest(self.environments))
        slots = ring.later(newest[:, None], ahead + 1)
        outlasts = tf.reshape(times >= self.steps[:, None] - ring.length, [-1])
        indices = ops.materialize_on_cpu(tf.reshape(slots, [-1]))
        return Rows(indices, used=ops.materialize_on_cpu(self.added & outlasts))

    def earlier_slots(self, steps: tf.Tensor | int) -> Rows:
        """Returns, for each frame, the slot of the one `steps` (at most the length) before it."""
        return Rows(self.before.earlier(self.slots.indices, steps), self.slots.used)

    def read_state(self, variable: StateVariable) -> tf.Tensor:
        """Returns each row's element of a variable that has one for each environment."""
        return tf.gather(variable.read(), self.environments)

    def write_state(self, variable: StateVariable, values: tf.Tensor) -> None:
        """Takes a value for each frame, and keeps that of each row's last frame in `variable`."""
        lasts = tf.gather(values, tf.range(0, self.size, self.row_length) + self.steps - 1)
        variable.assign(scatters.scatter(variable.read(), self.environments, lasts, self.steps > 0))

    def previous(self, values: tf.Tensor, carried: tf.Tensor) -> tf.Tensor:
        """Gives each frame the value of the one before it. A row's first frame gets `carried`."""
        shape = values.shape.as_list()
        rows = tf.reshape(values, [self.size // self.row_length, self.row_length, *shape[1:]])
        return tf.reshape(tf.concat([carried[:, None], rows[:, :-1]], 1), shape)

    def steps_since(self, restarts: tf.Tensor, carried: tf.Tensor) -> tf.Tensor:
        """Counts along each row, from `carried` on. The count is 0 where `restarts` is true.

        With 5 carried, restarts of 0 0 1 0 give the counts 5 6 0 1.
        """
        times = tf.range(self.row_length)
        latest = tf.where(tf.reshape(restarts, [-1, self.row_length]), times, -1)
        latest = ops.scan_columns(tf.maximum, latest, identity=-1)
        starts = tf.where(latest < 0, -carried[:, None], tf.cast(latest, carried.dtype))
        return tf.reshape(tf.cast(times, carried.dtype) - starts, [-1])


class StepPlan(Plan):
    """One frame for every environment of a lockstep ring. The slots are then consecutive."""

    @property
    def slots(self) -> Rows:
        return Rows.run(self.before.head(self.before.adds), self.size)

    def earlier_slots(self, steps: tf.Tensor | int) -> Rows:
        return Rows.run(self.before.earlier(self.slots.start, steps), self.size)

    def read_state(self, variable: StateVariable) -> tf.Tensor:
        return variable.read()

    def write_state(self, variable: StateVariable, values: tf.Tensor) -> None:
        variable.assign(values)

    def previous(self, values: tf.Tensor, carried: tf.Tensor) -> tf.Tensor:
        return carried

    def steps_since(self, restarts: tf.Tensor, carried: tf.Tensor) -> tf.Tensor:
        return tf.where(restarts, tf.zeros_like(carried), carried)
