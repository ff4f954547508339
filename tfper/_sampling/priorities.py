"""The stored priorities, the priority of new frames, and the counts of irregular updates."""

import tensorflow as tf

from tfper._inputs import Options
from tfper._math import levels
from tfper._sampling.extremes import Extreme
from tfper._sampling.masses import MassRule
from tfper._sampling.windows import WindowRule
from tfper._writing import NO_KEY, Plan, Ring
from tfper._xla import Array, Lifetime, Rows, Variables

_ONE = 0x3F800000
_INFINITY = 0x7F800000
_MAGNITUDE = 0x7FFFFFFF
_INHERITED = 0x80000000
"""Under "max_stored", this spare bit marks a default priority whose window had to wait for more
frames. Such a priority is never handed on. If it were, an outlier would pass from each waiting
frame to the next for ever, since no update can reach a window that cannot be drawn yet."""


class Priorities:
    """One raw priority per slot, as the uint32 bits of a finite, non-negative float32."""

    def __init__(
        self, variables: Variables, options: Options, mass_rule: MassRule, window_rule: WindowRule
    ) -> None:
        self._mass_rule = mass_rule
        self._window_rule = window_rule
        size = options.capacity
        self._bits = Array(variables, "priorities", tf.uint32, [size], rows=size)
        self._max_seen = variables.declare("max_seen", tf.uint32, (), _ONE, Lifetime.CLEARED)
        self.irregular = variables.declare("irregular_updates", tf.int64, [3])
        """How many updates were stale, non-finite and capped."""
        self._max_stored = None
        if options.new_priority == "max_stored":
            self._max_stored = Extreme(variables, "max_stored", levels.MAX, options.capacity)

    def read(self, slots: tf.Tensor) -> tf.Tensor:
        return self._bits.read(slots, lambda bits: bits & _MAGNITUDE)

    def add(self, plan: Plan, errors: tf.Tensor | None, default: tf.Tensor | None) -> None:
        """Stores the `errors` of new frames. A frame without a finite one gets the default.

        `default` replaces the current default, so that all blocks of a sequence can share one.
        """
        bits = tf.fill([plan.size], self.default() if default is None else default)
        if self._max_stored:
            bits = tf.where(self._window_rule.new_frames_wait(), bits | _INHERITED, bits)
        if errors is not None:
            given, accepted = self._accept(errors, plan.added, tf.constant(False))
            bits = tf.where(accepted, given, bits)
        self._bits.write(plan.slots, bits)

    def update(self, ring: Ring, keys: tf.Tensor, errors: tf.Tensor) -> tf.Tensor:
        """Stores the errors of live keys. Returns slots that include all that changed."""
        slots, live = ring.locate(keys)
        bits, accepted = self._accept(errors, live, stale=~live & tf.not_equal(keys, NO_KEY))
        self._bits.write_largest(Rows(slots, accepted), bits, 0)
        return slots

    def refresh(self, ring: Ring, slots: tf.Tensor) -> None:
        """Updates the largest stored priority, after a change at `slots` or of the cap."""

        def read(slots: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            bits = self._bits.read(slots)
            counted = (bits <= _MAGNITUDE) & ~self._mass_rule.is_capped(bits)
            counted &= ~self._window_rule.ruled_out(ring, slots)
            return tf.bitcast(bits, tf.float32), counted

        if self._max_stored:
            self._max_stored.refresh(slots, read)

    def default(self) -> tf.Tensor:
        """Returns the priority that a new frame would now get."""
        if not self._max_stored:
            return self._max_seen.read()
        largest = self._max_stored.value()
        return tf.bitcast(tf.where(largest >= 0, largest, 1.0), tf.uint32)

    def _accept(self, errors: tf.Tensor, live: tf.Tensor, stale: tf.Tensor) -> list[tf.Tensor]:
        """Returns the errors as priorities, and which to store: the finite ones that are `live`.

        It also counts the irregular ones, and keeps track of the largest priority seen.
        """
        bits = tf.bitcast(errors, tf.uint32) & _MAGNITUDE
        finite = bits < _INFINITY
        accepted = live & finite
        capped = self._mass_rule.is_capped(bits)
        kinds = [tf.broadcast_to(stale, tf.shape(bits)), live & ~finite, accepted & capped]
        self.irregular.add(tf.stack([tf.reduce_sum(tf.cast(kind, tf.int32)) for kind in kinds]))
        seen = tf.reduce_max(tf.where(accepted & ~capped, bits, 0))
        self._max_seen.assign(tf.maximum(self._max_seen.read(), seen))
        return [bits, accepted]
