"""The rules that turn a priority into a mass: proportional, loss-adjusted and rank-based.

Priorities come as the uint32 bits of non-negative floats, which are ordered like the floats.
"""

import abc
from collections.abc import Callable

import tensorflow as tf

from tfper._inputs import Options
from tfper._xla import Array, Lifetime, Variables, loops

SMALLEST = 2.0**-126
_LARGEST_TOTAL = 2.0**125  # Its reciprocal is still a normal float32.


class MassRule(abc.ABC):
    """Maps priorities to masses. What it declares as state is saved, cleared and placed for it.

    State that `mass` reads may change only in `fit`, after which every mass is computed anew.
    """

    weighted = True
    """Whether draws get importance weights. If not, every weight is 1."""

    def __init__(self, variables: Variables, options: Options) -> None:
        self.alpha = variables.declare("alpha", tf.float32, initial=options.alpha)
        epsilon = max(options.epsilon, SMALLEST) if options.epsilon else 0
        self.epsilon = variables.declare("epsilon", tf.float32, initial=epsilon)
        self.cap = _LARGEST_TOTAL / options.capacity

    @abc.abstractmethod
    def mass(self, priorities: tf.Tensor) -> tf.Tensor:
        """Returns the mass of each priority: 0, or a float32 from `SMALLEST` to `cap`."""

    def is_capped(self, priorities: tf.Tensor) -> tf.Tensor:
        """Whether the mass would be above `cap`."""
        return tf.zeros_like(priorities, tf.bool)

    def after_update(self, refit: Callable[[], None]) -> None:  # noqa: B027
        """Runs after each update of priorities. It may call `refit` to have `fit` called."""

    def fit(self, priorities: tf.Tensor) -> None:  # noqa: B027
        """Adapts the rule's state to the priorities of all slots. Those that do not count are 0."""


class Proportional(MassRule):
    """Mass is `(priority + epsilon) ** alpha`."""

    def mass(self, priorities: tf.Tensor) -> tf.Tensor:
        base = self._base(tf.bitcast(priorities, tf.float32))
        mass = tf.pow(tf.maximum(base, SMALLEST), self.alpha.read())
        # The bits tell a denormal priority from zero, which arithmetic may not.
        positive = (priorities > 0) | (base > 0)
        return tf.where(positive, tf.clip_by_value(mass, SMALLEST, self.cap), 0.0)

    def is_capped(self, priorities: tf.Tensor) -> tf.Tensor:
        limit = tf.pow(self.cap, 1 / self.alpha.read())
        return self._base(tf.bitcast(priorities, tf.float32)) > limit

    def _base(self, priorities: tf.Tensor) -> tf.Tensor:
        return priorities + self.epsilon.read()


class LossAdjusted(Proportional):
    """Mass is `max(priority, min_priority) ** alpha`."""

    weighted = False  # Its loss corrects the bias.

    def __init__(self, variables: Variables, options: Options) -> None:
        super().__init__(variables, options)
        self._min_priority = options.min_priority

    def _base(self, priorities: tf.Tensor) -> tf.Tensor:
        return tf.maximum(priorities, self._min_priority)


class Ranked(MassRule):
    """Mass is `rank ** -alpha`.

    The rank is one plus the number of larger priorities at the last sort, and 1 before the first.
    """

    def __init__(self, variables: Variables, options: Options) -> None:
        super().__init__(variables, options)
        self._capacity = options.capacity
        self._period = options.rerank_period or max(options.capacity // 256, 1)
        # Largest first. A zero is larger than nothing, so it also fills the unused places.
        self._sorted = Array(
            variables,
            "sorted_priorities",
            tf.uint32,
            [options.capacity],
            lifetime=Lifetime.CLEARED,
            rows=options.capacity,
            is_sorted=True,
        )
        self._updates = variables.declare("updates_since_sort", tf.int64, lifetime=Lifetime.CLEARED)

    def mass(self, priorities: tf.Tensor) -> tf.Tensor:
        # A bisection, since XLA's `searchsorted` compares each value with the whole array.
        def halve(step: tf.Tensor, larger: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            last = larger + (step - 1)
            passed = (last < self._capacity) & (self._sorted.read(last) > priorities)
            return tf.bitwise.right_shift(step, 1), tf.where(passed, larger + step, larger)

        start = (1 << (self._capacity.bit_length() - 1), tf.zeros_like(priorities, tf.int32))
        _, larger = tf.while_loop(lambda step, _: step > 0, halve, start)
        return tf.maximum(tf.pow(tf.cast(larger + 1, tf.float32), -self.alpha.read()), SMALLEST)

    def after_update(self, refit: Callable[[], None]) -> None:
        self._updates.add(1)
        loops.repeat_while(lambda: self._updates.read() >= self._period, refit)

    def fit(self, priorities: tf.Tensor) -> None:
        ordered = tf.sort(tf.bitcast(priorities, tf.int32), direction="DESCENDING")
        self._sorted.replace(tf.bitcast(ordered, tf.uint32))
        self._updates.assign(0)


RULES: dict[str, Callable[[Variables, Options], MassRule]] = {
    "proportional": Proportional,
    "rank": Ranked,
    "lap": LossAdjusted,
}
