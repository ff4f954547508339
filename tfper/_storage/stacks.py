"""Holds frames whose observation stacks the latest images, and stores each image once."""

from collections.abc import Sequence

import tensorflow as tf

from tfper._inputs.options import Options
from tfper._math import bits
from tfper._storage.plain import Plain
from tfper._storage.storage import Storage
from tfper._writing.ring import Ring
from tfper._writing.writers import Plan
from tfper._xla.arrays import Rows
from tfper._xla.variables import Variables

_FIRST = 0  # TF-Agents' `StepType.FIRST`.


class Stacks(Storage):
    """Keeps only the newest image of each observation.

    The images have a ring of their own, `size - 1` adds longer, so the oldest frame's stack can be
    rebuilt too. In its observation's place a frame holds its reach: how many earlier images belong
    to its episode, up to `size - 1`.
    """

    def __init__(self, variables: Variables, options: Options) -> None:
        fields, size = options.fields, options.frame_stack
        observation, step_type = fields.index("observation"), fields.index("step_type")
        assert size and observation is not None and step_type is not None  # `Options` has checked.
        self._observation, self._step_type, self._size = observation, step_type, size
        self._spec = fields.specs[observation]
        image = tf.TensorSpec(self._spec.shape[:-1], self._spec.dtype)
        specs = self._replace(fields.specs, tf.TensorSpec([], tf.int32))
        self._frames = Plain(variables, "frames", specs, options.capacity)
        room = options.capacity + (size - 1) * options.batch_size
        self._images = Plain(variables, "images", [image], room)
        self._broken = variables.declare("broken_stacks", tf.int64)
        self.tables = self._frames.tables + self._images.tables
        self.demand = (
            f"The observation is not what frame_stack={size} expects: the previous stack moved on "
            "by one image or, on a FIRST step, one image repeated. Add every step in order, or "
            "leave frame_stack out."
        )

    def add(self, plan: Plan, values: Sequence[tf.Tensor]) -> None:
        reach, broken = self._inspect(plan, values)
        self._broken.add(plan.slots.count(broken))
        self._frames.add(plan, self._replace(values, reach))
        # The first frame may come from the middle of an episode, and so brings all its images.
        longer = plan.longer(self._size - 1)
        slots = tf.concat([longer.back(n).indices for n in reversed(range(self._size))], 0)
        used = tf.repeat(tf.equal(self._steps_back(), 0) | plan.opens_ring, plan.size)
        images = tf.concat(tf.unstack(values[self._observation], axis=-1), 0)
        self._images.write(Rows(slots, used), [images])

    def read(self, ring: Ring, slots: tf.Tensor, valid: tf.Tensor) -> list[tf.Tensor]:
        values = self._frames.read(ring, slots, valid)
        longer = ring.longer(self._size - 1)
        steps_back = tf.minimum(self._steps_back()[:, None], values[self._observation])
        image_slots = tf.reshape(longer.earlier(ring.slots_in(longer, slots), steps_back), [-1])
        (images,) = self._images.read(longer, image_slots, _for_each(valid, self._size))
        return self._replace(values, tf.stack(tf.split(images, self._size), -1))

    def meets_demand(self, plan: Plan, values: Sequence[tf.Tensor]) -> tf.Tensor:
        return ~tf.reduce_any(self._inspect(plan, values)[1])

    def num_broken(self) -> tf.Tensor:
        return self._broken.read()

    def _inspect(self, plan: Plan, values: Sequence[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each new frame's reach, and whether it would fail to come back bit for bit."""
        ring, slots = plan.before, plan.back(1).indices
        reach = self._frames.read(ring, slots, tf.constant(True))[self._observation]
        first = tf.reshape(tf.equal(values[self._step_type], _FIRST), [-1])
        reach = tf.where(plan.opens_ring, self._size - 1, tf.minimum(reach + 1, self._size - 1))

        stack, previous = (
            values[self._observation],
            self.read(ring, slots, tf.constant(True))[self._observation],
        )
        restarted = self._same(stack, tf.repeat(stack[..., -1:], self._size, -1))
        continued = self._same(stack, tf.concat([previous[..., 1:], stack[..., -1:]], -1))
        return tf.where(first, 0, reach), ~tf.where(first, restarted, continued | plan.opens_ring)

    def _same(self, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        a, b = (bits.encode(stack, self._spec, bits.unit(self._spec)) for stack in (a, b))
        return tf.reduce_all(tf.equal(a, b), 1)

    def _steps_back(self) -> tf.Tensor:
        return tf.range(self._size - 1, -1, -1)

    def _replace(self, values: Sequence[tf.Tensor], observation: tf.Tensor) -> list[tf.Tensor]:
        return [observation if i == self._observation else v for i, v in enumerate(values)]


def _for_each(valid: tf.Tensor, images: int) -> tf.Tensor:
    return tf.tile(valid, [images]) if valid.shape.rank else valid
