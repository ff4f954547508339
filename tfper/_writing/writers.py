"""A writer owns the counters of a ring, and plans each add. The other parts follow its plan."""

import dataclasses

import tensorflow as tf

from tfper._inputs.options import Options
from tfper._writing.plans import Plan, SequencePlan
from tfper._writing.ring import Ring
from tfper._writing.uneven import UnevenRing
from tfper._xla import scatters
from tfper._xla.variables import Lifetime, Variables

Counters = tuple[tf.Tensor, tf.Tensor]


class LockstepWriter:
    """Every add brings equally many frames for each environment."""

    _RING = Ring

    def __init__(self, variables: Variables, options: Options) -> None:
        self._environments, self._length = options.batch_size, options.max_length
        self._adds = variables.declare("adds", tf.int64, self._shape(), lifetime=Lifetime.CLEARED)
        self._first_key = variables.declare("first_key", tf.int64)

    def counters(self) -> Counters:
        return self._adds.read(), self._first_key.read()

    def ring(self, counters: Counters | None = None) -> Ring:
        """The ring as it is now, or as it was when `counters` were read."""
        return self._RING(self._environments, self._length, *(counters or self.counters()))

    def plan_step(self, environments: tf.Tensor | None) -> Plan:
        """Plans one frame for each of `environments`, or for all."""
        ring = self.ring()
        return Plan(ring, dataclasses.replace(ring, adds=ring.adds + 1))

    def plan_sequence(self, environments: tf.Tensor | None, room: int, steps: tf.Tensor) -> Plan:
        """Plans the first `steps` of `room` frames for each. `steps` may have one for each too."""
        ring, steps = self.ring(), tf.reduce_min(steps)
        after = dataclasses.replace(ring, adds=ring.adds + tf.cast(steps, tf.int64))
        lanes = tf.range(self._environments)
        return SequencePlan(ring, after, lanes, tf.fill([self._environments], steps), room)

    def commit(self, plan: Plan) -> None:
        self._adds.assign(plan.after.adds)

    def retire_keys(self) -> None:
        """Comes before a clear, so that no key is given out again."""
        self._first_key.assign(self.ring().next_key)

    def _shape(self) -> list[int]:
        return []


class UnevenWriter(LockstepWriter):
    """Each environment goes at its own pace."""

    _RING = UnevenRing

    def plan_step(self, environments: tf.Tensor | None) -> Plan:
        return self.plan_sequence(environments, 1, tf.constant(1, tf.int32))

    def plan_sequence(self, environments: tf.Tensor | None, room: int, steps: tf.Tensor) -> Plan:
        ring = self.ring()
        if environments is None:
            lanes, steps = tf.range(self._environments), tf.broadcast_to(steps, self._shape())
            adds = ring.adds + tf.cast(steps, tf.int64)
        else:
            valid = is_first_in_range(environments, self._environments)
            lanes, steps = (
                tf.where(valid, tf.cast(environments, tf.int32), 0),
                tf.where(valid, steps, 0),
            )
            adds = scatters.scatter(ring.adds, lanes, tf.cast(steps, tf.int64), combine=tf.add)
        return SequencePlan(ring, dataclasses.replace(ring, adds=adds), lanes, steps, room)

    def _shape(self) -> list[int]:
        return [self._environments]


def first_rows(environments: tf.Tensor, count: int) -> tf.Tensor:
    """For each of `count` environments, the first row that names it, or else the number of rows."""
    rows = tf.size(environments)
    places = tf.where((environments >= 0) & (environments < count), environments, count)
    firsts = tf.fill([count + 1], rows)
    return scatters.scatter(firsts, tf.cast(places, tf.int32), tf.range(rows), combine=tf.minimum)[
        :-1
    ]


def is_first_in_range(environments: tf.Tensor, count: int) -> tf.Tensor:
    """Whether each row names one of `count` environments, and no earlier row names the same."""
    firsts = tf.gather(
        first_rows(environments, count), tf.clip_by_value(environments, 0, count - 1)
    )
    return tf.equal(firsts, tf.range(tf.size(environments)))
