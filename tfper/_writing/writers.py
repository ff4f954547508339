"""A writer owns the counters of a ring, and plans each add. The other parts follow its plan."""

import dataclasses

import tensorflow as tf

from tfper._inputs.options import Options
from tfper._writing.ring import Ring
from tfper._xla.arrays import Rows
from tfper._xla.variables import Lifetime, Variables


@dataclasses.dataclass(frozen=True)
class Plan:
    """One add: the ring before and after it, and where its frames go."""

    before: Ring
    after: Ring

    @property
    def size(self) -> int:
        """The number of frames."""
        return self.before.environments

    @property
    def slots(self) -> Rows:
        return Rows.run(self.before.head, self.size)

    @property
    def opens_ring(self) -> tf.Tensor:
        """Whether the frames are the first of their environments since the last clear."""
        return tf.equal(self.before.adds, 0)

    def back(self, steps: tf.Tensor | int) -> Rows:
        """The slots that were filled `steps` (at most the ring's length) adds before."""
        return Rows.run(self.before.earlier(self.before.head, steps), self.size)

    def longer(self, steps: int) -> "Plan":
        """The same add, to a ring that has room for `steps` more."""
        return Plan(self.before.longer(steps), self.after.longer(steps))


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
