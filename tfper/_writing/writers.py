"""A writer owns the counters of a ring, and plans each add. The other parts follow its plan."""

import dataclasses

import tensorflow as tf

from tfper._inputs.options import Options
from tfper._writing.plans import Plan
from tfper._writing.ring import Ring
from tfper._xla.variables import Lifetime, Variables


class LockstepWriter:
    """Every add brings a frame for each environment."""

    def __init__(self, variables: Variables, options: Options) -> None:
        self._options = options
        self._adds = variables.declare("adds", tf.int64, lifetime=Lifetime.CLEARED)
        self._first_key = variables.declare("first_key", tf.int64)

    def counters(self) -> tuple[tf.Tensor, tf.Tensor]:
        return self._adds.read(), self._first_key.read()

    def ring(self, counters: tuple[tf.Tensor, tf.Tensor] | None = None) -> Ring:
        """The ring as it is now, or as it was when `counters` were read."""
        options = self._options
        return Ring(options.batch_size, options.max_length, *(counters or self.counters()))

    def plan(self) -> Plan:
        ring = self.ring()
        return Plan(ring, dataclasses.replace(ring, adds=ring.adds + 1))

    def commit(self, plan: Plan) -> None:
        self._adds.assign(plan.after.adds)

    def retire_keys(self) -> None:
        """Comes before a clear, so that no key is given out again."""
        self._first_key.assign(self.ring().next_key)
