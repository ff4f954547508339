"""Holds every field of a frame as it is."""

from collections.abc import Collection, Sequence

import tensorflow as tf

from tfper._storage.tables import Values, lay_out
from tfper._writing import Plan, Ring
from tfper._xla import Rows, Variables


class Storage:
    """The frames of `capacity` slots. A field is named by its index in the flattened spec."""

    violation_message = ""
    """A storage has a constraint if some frames would not be read back unchanged. This message
    refuses such frames. It is empty if there is no constraint."""

    def __init__(self, variables: Variables, specs: Sequence[tf.TensorSpec], capacity: int) -> None:
        self._frames = lay_out(variables, "frames", specs, capacity)
        self.tables = self._frames
        """The tables that hold the frames. Only `add` and `update` change them."""

    def add(self, plan: Plan, values: Sequence[tf.Tensor], flags: tf.Tensor | None) -> None:
        """Stores the fields of new frames. `flags` is None if the buffer follows no episodes."""
        for table in self._frames:
            table.write(plan.slots, values)

    def read(
        self, ring: Ring, slots: tf.Tensor, valid: tf.Tensor, fields: Collection[int]
    ) -> Values:
        """Returns `fields` of the frames at a vector of slots, and gathers no other field.

        Rows are zeros where `valid` is false. It is a scalar, or has an element for each slot.
        """
        return {i: v for table in self._frames for i, v in table.read(slots, valid, fields).items()}

    def update(self, slots: Rows, values: Values) -> None:
        """Overwrites some fields of stored frames. The used slots must differ from each other."""
        for table in self._frames:
            if table.specs.keys() & values.keys():
                others = table.specs.keys() - values.keys()
                table.write(slots, table.read(slots.indices, tf.constant(True), others) | values)

    def num_violations(self) -> tf.Tensor:
        """Returns how many frames were stored against the constraint, since XLA cannot raise."""
        return tf.zeros([], tf.int64)
