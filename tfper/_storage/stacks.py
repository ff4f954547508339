"""Holds frames in which a field stacks the latest images, and stores each image once."""

from collections.abc import Sequence

import tensorflow as tf

from tfper._episodes import marks
from tfper._episodes.marks import Steps
from tfper._inputs.options import Options
from tfper._math import bits
from tfper._storage.plain import Plain
from tfper._storage.storage import Storage
from tfper._writing.plans import Plan
from tfper._writing.ring import Ring
from tfper._xla.arrays import Rows
from tfper._xla.variables import Variables


class Stacks(Storage):
    """Keeps only the newest image of each stack.

    The images have a ring of their own, `size - 1` adds longer, so the oldest frame's stack can be
    rebuilt too. In its stack's place a frame holds its reach: how many earlier images belong to its
    episode, up to `size - 1`.
    """

    def __init__(self, variables: Variables, options: Options) -> None:
        stack, fields = options.frame_stack, options.fields
        self._size, self._repeats = stack.size, stack.padding == "repeat"
        self._field, self._axis = fields.paths.index(stack.field), stack.axis + 1
        shape, dtype = fields.specs[self._field].shape.as_list(), fields.specs[self._field].dtype
        shape[stack.axis] //= stack.size
        self._image = tf.TensorSpec(shape, dtype)
        specs = self._replace(fields.specs, tf.TensorSpec([], tf.int32))
        self._frames = Plain(variables, "frames", specs, options.capacity)
        room = options.capacity + (stack.size - 1) * options.batch_size
        self._images = Plain(variables, "images", [self._image], room)
        self._broken = variables.declare("broken_stacks", tf.int64)
        self.tables = self._frames.tables + self._images.tables
        start = "one image repeated" if self._repeats else "zeros and one image"
        self.demand = (
            f"The field {'/'.join(map(str, stack.field))} is not what frame_stack={stack.size} "
            f"expects: the previous stack moved on by one image or, where an episode starts, "
            f"{start}. Check the axis and padding of tfper.FrameStack, add every step in order, "
            "and call end_episodes after a reset by hand. A copy_from that begins in mid-episode "
            "needs an empty buffer."
        )

    def add(self, plan: Plan, values: Sequence[tf.Tensor], steps: Steps | None) -> None:
        reach, broken = self._inspect(plan, values, steps)
        self._broken.add(tf.reduce_sum(tf.cast(broken, tf.int32)))
        self._frames.add(plan, self._replace(values, reach), steps)
        longer, (*older, newest) = plan.longer(self._size - 1), self._split(values[self._field])
        if older:  # An environment's first frame may be mid-episode, so it brings all its images.
            ring = longer.before
            slots = ring.earlier(ring.newest(plan.lanes), self._steps_back()[1:])
            firsts = list(map(plan.firsts, older))
            used = tf.tile(plan.opens_ring, [len(older)])
            self._images.write(Rows(tf.reshape(slots, [-1]), used), [tf.concat(firsts, 0)])
        self._images.add(longer, [newest], steps)

    def read(self, ring: Ring, slots: tf.Tensor, valid: tf.Tensor) -> list[tf.Tensor]:
        values = self._frames.read(ring, slots, valid)
        longer, reach = ring.longer(self._size - 1), values[self._field]
        places = longer.earlier(ring.slots_in(longer, slots), tf.minimum(self._steps_back(), reach))
        valid &= self._steps_back() <= (
            tf.fill(tf.shape(reach), self._size) if self._repeats else reach
        )
        (images,) = self._images.read(longer, tf.reshape(places, [-1]), tf.reshape(valid, [-1]))
        return self._replace(values, tf.concat(tf.split(images, self._size), self._axis))

    def misfits(self, plan: Plan, values: Sequence[tf.Tensor], steps: Steps | None) -> tf.Tensor:
        return self._inspect(plan, values, steps)[1]

    def num_broken(self) -> tf.Tensor:
        return self._broken.read()

    def _inspect(
        self, plan: Plan, values: Sequence[tf.Tensor], steps: Steps | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each new frame's reach, and whether it would fail to come back bit for bit."""
        assert steps
        ring, slots, always = plan.before, plan.before.newest(plan.lanes), tf.constant(True)
        previous = plan.previous(values[self._field], self.read(ring, slots, always)[self._field])
        *older, newest = self._split(values[self._field])
        padding = newest if self._repeats else tf.zeros_like(newest)
        restarted = self._same(older, [padding] * len(older)) & marks.has(steps.marks, marks.START)
        continued = self._same(older, self._split(previous)[1:])
        continued |= plan.previous(tf.zeros([plan.size], tf.bool), plan.opens_ring)

        reach = self._frames.read(ring, slots, always)[self._field]
        reach = plan.since(
            restarted | steps.first, tf.where(plan.opens_ring, self._size, reach + 1)
        )
        return tf.minimum(reach, self._size - 1), plan.real & ~(
            restarted | (continued & ~steps.first)
        )

    def _same(self, these: list[tf.Tensor], those: list[tf.Tensor]) -> tf.Tensor:
        same = tf.constant(True)
        for pair in zip(these, those, strict=True):
            a, b = (bits.encode(image, self._image, bits.unit(self._image)) for image in pair)
            same &= tf.reduce_all(tf.equal(a, b), 1)
        return same

    def _split(self, stacks: tf.Tensor) -> list[tf.Tensor]:
        return tf.split(stacks, self._size, self._axis)

    def _steps_back(self) -> tf.Tensor:
        return tf.range(self._size - 1, -1, -1)[:, None]

    def _replace(self, values: Sequence[tf.Tensor], stack: tf.Tensor) -> list[tf.Tensor]:
        return [stack if i == self._field else value for i, value in enumerate(values)]
