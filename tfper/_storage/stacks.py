"""Holds frames in which a field stacks the latest images, and stores each image once."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import tensorflow as tf

from tfper._episodes import flags as f
from tfper._inputs import Options
from tfper._math import bits
from tfper._storage.storage import Storage
from tfper._storage.tables import Values, lay_out
from tfper._writing import Plan, Ring
from tfper._xla import Rows, Variables, loops, ops


class CheckedFrames(NamedTuple):
    """Frames that have been checked, but not stored."""

    violations: tf.Tensor
    """Whether each frame would violate the constraint."""
    add: Callable[[Plan], None]
    """Stores them without a second check, by a plan that adds all of them or none."""


class Stacks(Storage):
    """Keeps only the newest image of each stack, and rebuilds the stack from the frames before.

    In its stack's place a frame holds its stack depth: how many of the stack's older images belong
    to its episode. The others are padding. With stacks of 3 that repeat the first image:

        stack   aaa  aab  abc  bcd  xxx  xxy
        image     a    b    c    d    x    y
        depth     0    1    2    2    0    1

    The images have a ring of their own, longer by `size - 1`, so that the oldest frame's stack can
    be rebuilt too.
    """

    def __init__(self, variables: Variables, options: Options) -> None:
        stack = options.frame_stack
        fields = options.fields
        self._size = stack.size
        self._repeats = stack.padding == "repeat"
        self._field = fields.paths.index(stack.field)
        spec = fields.specs[self._field]
        self._shape = spec.shape.as_list()
        # A stack is handled as `[outer, size, inner]`, and an image as a flat vector.
        self._outer = math.prod(self._shape[: stack.axis])
        self._inner = math.prod(self._shape[stack.axis :]) // stack.size
        self._image = tf.TensorSpec([self._outer * self._inner], spec.dtype)
        specs = self._replace_stack(fields.specs, tf.TensorSpec([], tf.int32))
        super().__init__(variables, specs, options.capacity)
        capacity = options.capacity + (stack.size - 1) * options.batch_size
        (self._images,) = lay_out(variables, "images", [self._image], capacity)
        self._violations = variables.declare("broken_stacks", tf.int64)
        self.tables = [*self._frames, self._images]
        start = "one image repeated" if self._repeats else "zeros and one image"
        self.violation_message = (
            f"The field {'/'.join(map(str, stack.field))} is not what frame_stack={stack.size} "
            f"expects: the previous stack moved on by one image or, where an episode starts, "
            f"{start}. Check the axis and padding of tfper.FrameStack, add every step in order, "
            "and call end_episodes after a reset by hand. A copy_from that begins in mid-episode "
            "needs an empty buffer."
        )

    def add(self, plan: Plan, values: Sequence[tf.Tensor], flags: tf.Tensor | None) -> None:
        checked = self.check(plan, values, flags)
        self._violations.add(tf.reduce_sum(tf.cast(checked.violations, tf.int32)))
        checked.add(plan)

    def check(self, plan: Plan, values: Sequence[tf.Tensor], flags: tf.Tensor) -> CheckedFrames:
        # XLA would repeat whatever computes the stacks in each of the kernels that read them.
        stacks = tf.reshape(values[self._field], [plan.size, math.prod(self._shape)])
        values = self._replace_stack(values, ops.materialize_on_cpu(stacks))
        depths, violations = self._compare(plan, values[self._field], flags)
        return CheckedFrames(violations, lambda plan: self._write(plan, values, depths))

    def _write(self, plan: Plan, values: Sequence[tf.Tensor], depths: tf.Tensor) -> None:
        stacks = values[self._field]
        longer = plan.lengthened(self._size - 1)
        super().add(plan, self._replace_stack(values, depths), None)

        def write_older_images() -> tuple[()]:
            ring = longer.before
            older = self._split(stacks[:: plan.row_length])[:-1]
            slots = ring.earlier(ring.newest(plan.environments), tf.range(len(older))[::-1, None])
            rows = Rows(tf.reshape(slots, [-1]), tf.tile(plan.fills_empty, [len(older)]))
            self._images.write(rows, [tf.concat(older, 0)])
            return ()

        if self._size > 1:  # An environment's first frame may be mid-episode, and brings them all.
            loops.skip_unless(tf.reduce_any(plan.fills_empty), write_older_images)
        self._images.write(longer.slots, self._split(stacks)[-1:])

    def read(
        self, ring: Ring, slots: tf.Tensor, valid: tf.Tensor, fields: Collection[int]
    ) -> Values:
        values = super().read(ring, slots, valid, fields)
        if self._field in fields:
            # The rows come in the order of the result, so that each byte is moved only once.
            rows, shown = self._image_rows(ring, slots, values[self._field])
            shown &= tf.reshape(valid, [-1, 1])
            values[self._field] = self._images.read_through(self._join, _flat(rows), _flat(shown))
        return values

    def num_violations(self) -> tf.Tensor:
        return self._violations.read()

    def _image_rows(
        self, ring: Ring, slots: tf.Tensor, depths: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns where the images of the stacks at `slots` lie, and which are not to be zeros.

        Both are `[slots, size]`, oldest first.
        """
        longer = ring.lengthened(self._size - 1)
        depths = depths[:, None]
        back = tf.range(self._size - 1, -1, -1)  # How many adds ago each image was the newest.
        rows = longer.earlier(ring.slots_in(longer, slots)[:, None], tf.minimum(back, depths))
        return rows, tf.ones_like(rows, tf.bool) if self._repeats else back <= depths

    def _compare(
        self, plan: Plan, stacks: tf.Tensor, flags: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each new frame's stack depth, and whether its stack would not come back whole.

        A stack comes back whole in two cases:

        - It restarts: its frame is a START, and all its older images are padding.
        - It continues: its older images are the newer ones of the stack before it, and it is not
          known to be an episode's first. An empty environment's first stack counts as continuing,
          since all its images are stored.
        """
        ring = plan.before
        slots = plan.before.newest(plan.environments)
        always = tf.constant(True)
        depths = super().read(ring, slots, always, [self._field])[self._field]
        is_start = f.has(flags, f.START)
        is_first = f.has(flags, f.FIRST)

        def has_only_padding() -> tf.Tensor:
            *older, newest = self._split(stacks)
            padding = newest if self._repeats else tf.zeros_like(newest)
            return self._same_bits(older, [padding] * len(older))

        restarts = is_start
        continues = tf.ones_like(is_start)
        if self._size > 1:
            restarts &= loops.skip_unless(tf.reduce_any(is_start), has_only_padding, is_start)
            newer = [tf.transpose(x)[1:] for x in self._image_rows(ring, slots, depths)]
            rows, shown = map(_flat, newer)
            stored = self._images.read(rows, shown, [0])[0]
            images = self._split(stacks)
            previous = map(plan.previous, images[1:], tf.split(stored, self._size - 1))
            continues = self._same_bits(images[:-1], list(previous))
        continues |= plan.previous(tf.zeros([plan.size], tf.bool), plan.fills_empty)
        violations = plan.added & ~(restarts | (continues & ~is_first))

        carried = tf.where(plan.fills_empty, self._size, depths + 1)
        depths = plan.steps_since(restarts | is_first, carried)
        return tf.minimum(depths, self._size - 1), violations

    def _same_bits(self, these: list[tf.Tensor], those: list[tf.Tensor]) -> tf.Tensor:
        """Whether each frame has the same images in both lists.

        A reduction is slow on a CPU, so the pairs are first combined element by element.
        """
        encode = functools.partial(bits.encode, spec=self._image, dtype=bits.unit(self._image))
        pairs = zip(map(encode, these), map(encode, those), strict=True)
        differences = functools.reduce(tf.bitwise.bitwise_or, [a ^ b for a, b in pairs])
        return tf.equal(tf.reduce_max(differences, 1), 0)

    def _split(self, stacks: tf.Tensor) -> list[tf.Tensor]:
        """Returns the images of the stacks, oldest first."""
        # XLA does not vectorize a loop over a slice that has axes of size 1.
        if self._outer == 1:
            return tf.split(tf.reshape(stacks, [-1, self._size * self._inner]), self._size, 1)
        inner = [self._inner] if self._inner > 1 else []
        images = tf.unstack(tf.reshape(stacks, [-1, self._outer, self._size, *inner]), axis=2)
        return [tf.reshape(image, [-1, *self._image.shape]) for image in images]

    def _join(self, images: tf.Tensor) -> tf.Tensor:
        """Turns each `size` consecutive images into a stack."""
        images = tf.reshape(images, [-1, self._size, self._outer, self._inner])
        return tf.reshape(tf.transpose(images, [0, 2, 1, 3]), [-1, *self._shape])

    def _replace_stack(self, values: Sequence[tf.Tensor], other: tf.Tensor) -> list[tf.Tensor]:
        return [other if i == self._field else value for i, value in enumerate(values)]


def _flat(values: tf.Tensor) -> tf.Tensor:
    """Returns a vector. A CPU computes it ahead, since a gather would do so again for each byte."""
    return ops.materialize_on_cpu(tf.reshape(values, [-1]))
