"""Decides which slots start a drawable window: one that may be drawn, whatever its priority."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfper._inputs import Options
from tfper._writing import Plan, Ring
from tfper._xla import Lifetime, ReadableArray, Rows, Variables


class Change(NamedTuple):
    """Tells the sampler whether the windows that start at some slots are now drawable."""

    slots: Rows
    drawable: tf.Tensor | None
    """A bool for each slot, or None if no window there is drawable."""


OnChange = Callable[..., None]
"""Takes one `Change`, or two in their order, and brings the sum tree up to date with them."""


class WindowRule:
    """A value of the option `windows`. It knows which windows are drawable, and counts them.

    This class is "any", under which every whole window is drawable.
    """

    can_merge = True
    """Whether an add still writes in place when it is one merged kernel."""
    pads = False
    """Whether a drawn window stops with its episode, and is zeros from there on."""

    def __init__(self, variables: Variables, options: Options, flags: ReadableArray | None) -> None:
        """`flags` holds the episode flags of the stored frames, if the buffer follows episodes."""
        self.fixed_num_steps = options.num_steps
        self._period = options.period
        self._num_steps = variables.declare("num_steps", tf.uint32, initial=options.num_steps or 1)
        self.num_drawable = variables.declare("num_drawable", tf.int64, lifetime=Lifetime.DERIVED)

    @property
    def num_steps(self) -> tf.Tensor | int:
        """The window length that the tree describes: the fixed one, or that of the last draw."""
        return self.fixed_num_steps or tf.cast(self._num_steps.read(), tf.int32)

    def set_num_steps(self, num_steps: int) -> None:
        self._num_steps.assign(num_steps)

    def has_frames(self, ring: Ring, num_steps: int) -> tf.Tensor:
        """Whether some environment holds enough frames for a window of `num_steps`."""
        return ring.longest >= num_steps

    def new_frames_wait(self) -> tf.Tensor | bool:
        """Whether a new frame's window may need later frames before it can be drawn."""
        return self.num_steps > 1

    def evaluate(self, ring: Ring, slots: tf.Tensor, num_steps: tf.Tensor | int) -> tf.Tensor:
        """Works out whether the window of `num_steps` at each slot is drawable."""
        return self._is_on_period(ring, slots) & ring.has_followers(slots, num_steps - 1)

    def drawable(self, ring: Ring, slots: tf.Tensor) -> tf.Tensor:
        """Like `evaluate`, for the current length. A rule may answer from stored results."""
        return self.evaluate(ring, slots, self.num_steps)

    def reevaluate(self, ring: Ring, slots: Rows) -> tf.Tensor:
        """Like `drawable`, but it works the results out anew, and stores them if the rule does."""
        return self.evaluate(ring, slots.indices, self.num_steps)

    def add(self, plan: Plan, flags: tf.Tensor | None, on_change: OnChange) -> None:
        """Updates the windows for new frames, whose episode flags are stored already.

        Each new frame destroys the window that started in its slot. It also completes the window
        that starts `num_steps - 1` frames before it, which may now become drawable.
        """
        self._uncount_overwritten(plan)
        completed = plan.earlier_slots(self.num_steps - 1)
        drawable = self.evaluate(plan.after, completed.indices, self.num_steps)
        self.num_drawable.add(completed.count(drawable))
        self._commit(Change(plan.slots, None), Change(completed, drawable), on_change)

    def end_episodes(self, ring: Ring, chosen: tf.Tensor, on_change: OnChange) -> None:
        """Updates the windows of the `chosen` environments, whose streams have broken."""

    def ruled_out(self, ring: Ring, slots: tf.Tensor) -> tf.Tensor:
        """Whether no later add can make the window at each slot drawable.

        That is so if the slot is empty or off the period, or if the rule rejects its whole window.
        """
        whole = ring.has_followers(slots, self.num_steps - 1)
        return ~self._is_on_period(ring, slots) | (whole & ~self.drawable(ring, slots))

    def _commit(self, new: Change, completed: Change, on_change: OnChange) -> None:
        """Passes on the changes of an add, and stores them if the rule does."""
        on_change(new, completed)

    def _uncount_overwritten(self, plan: Plan) -> None:
        """Stops counting the windows that start in the slots which an add overwrites."""
        self.num_drawable.add(-plan.slots.count(self.drawable(plan.before, plan.slots.indices)))

    def _is_on_period(self, ring: Ring, slots: tf.Tensor) -> tf.Tensor:
        """Whether each slot holds a frame on which `period` lets a window start."""
        if self._period == 1:
            return ring.holds(slots)
        return ring.holds(slots) & tf.equal(tf.truncatemod(ring.ids(slots), self._period), 0)
