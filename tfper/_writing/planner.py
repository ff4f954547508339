"""A planner owns the counters of a ring, and plans each add. The other parts follow its plan."""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from tfper._inputs import Options
from tfper._writing import generations
from tfper._writing.plans import Plan, StepPlan
from tfper._writing.ring import Ring
from tfper._xla import Lifetime, StateVariable, Variables, scatters


class Counters(NamedTuple):
    """All that changes in a `Ring`, read at one moment."""

    adds: tf.Tensor
    first_key: tf.Tensor
    generations: generations.Generations


class Planner:
    """Counts the adds since the last clear, and the keys that were given out before that."""

    def __init__(self, variables: Variables, options: Options) -> None:
        self._num_environments = options.batch_size
        self._length = options.max_length
        shape = [] if options.lockstep else [options.batch_size]
        self._adds = variables.declare("adds", tf.int64, shape, lifetime=Lifetime.CLEARED)
        self._first_key = variables.declare("first_key", tf.int64)
        shape = [options.batch_size, generations.REMEMBERED]
        self._generations = variables.register(StateVariable("generations", tf.int64, shape))

    def counters(self) -> Counters:
        return Counters(
            adds=self._adds.read(),
            first_key=self._first_key.read(),
            generations=generations.Generations(self._generations.read()),
        )

    def ring(self, counters: Counters | None = None) -> Ring:
        """Returns the ring as it is now, or as it was when `counters` were read."""
        counters = counters or self.counters()
        return Ring(
            num_environments=self._num_environments,
            length=self._length,
            adds=counters.adds,
            first_key=counters.first_key,
            generations=counters.generations,
        )

    def plan(self, environments: tf.Tensor | None, length: int, steps: tf.Tensor | None) -> Plan:
        """Plans rows of `length` frames, for `environments` or for all.

        Each row adds its first `steps`, or with None its one frame. A row for a duplicate or
        unknown environment adds none.
        """
        ring = self.ring()
        count = self._num_environments
        in_lockstep = not self._adds.shape
        kind = StepPlan if in_lockstep and steps is None else Plan
        steps = tf.constant(1, tf.int32) if steps is None else steps
        if environments is None:
            steps = tf.reduce_min(steps) if in_lockstep else steps
            adds = ring.adds + tf.cast(steps, tf.int64)
            environments = tf.range(count)
            steps = tf.broadcast_to(steps, [count])
        else:
            valid = is_first_in_range(environments, count)
            environments = tf.where(valid, tf.cast(environments, tf.int32), 0)
            steps = tf.where(valid, steps, 0)
            adds = scatters.scatter(ring.adds, environments, tf.cast(steps, tf.int64), None, tf.add)
        return kind(ring, dataclasses.replace(ring, adds=adds), environments, steps, length)

    def commit(self, plan: Plan) -> None:
        self._adds.assign(plan.after.adds)

    def retire_keys(self) -> None:
        """Moves the first key past all keys so far, so that none comes again after a clear."""
        self._first_key.add(tf.reduce_max(self._adds.read()) * self._num_environments)

    def next_keys(self) -> tf.Tensor:
        """Returns the key of each environment's next frame."""
        ring = self.ring()
        return ring.generations.keys(ring.next_numbers)

    def skip_past(self, keys: tf.Tensor) -> None:
        """Begins a new generation, if some environment's next key is below its one of `keys`."""
        ring = self.ring()
        went_back = tf.reduce_any(self.next_keys() < keys)
        new = ring.generations.with_new(ring.next_numbers, tf.reduce_max(keys))
        self._generations.assign(tf.where(went_back, new, ring.generations.first_keys))


def first_rows(environments: tf.Tensor, count: int) -> tf.Tensor:
    """Returns the first row that names each of `count` environments, or else the number of rows."""
    rows = tf.size(environments)
    named = tf.where((environments >= 0) & (environments < count), environments, count)
    firsts = tf.fill([count + 1], rows)
    return scatters.scatter(firsts, tf.cast(named, tf.int32), tf.range(rows), None, tf.minimum)[:-1]


def is_first_in_range(environments: tf.Tensor, count: int) -> tf.Tensor:
    """Whether each row names one of `count` environments, and no earlier row names the same."""
    firsts = first_rows(environments, count)
    named = tf.clip_by_value(environments, 0, count - 1)
    return tf.equal(tf.gather(firsts, named), tf.range(tf.size(environments)))
