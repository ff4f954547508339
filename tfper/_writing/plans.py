"""The plan of one add: where its frames go, and how they follow one another."""

import dataclasses

import tensorflow as tf

from tfper._writing.ring import Ring
from tfper._xla.arrays import Rows
from tfper._xla.variables import Cell


@dataclasses.dataclass(frozen=True)
class Plan:
    """One frame for every environment. Each of those is a lane of the add."""

    before: Ring
    after: Ring

    @property
    def lanes(self) -> tf.Tensor:
        """The environment of each lane."""
        return tf.range(self.before.environments)

    @property
    def size(self) -> int:
        """The number of frames."""
        return self.before.environments

    @property
    def steps(self) -> tf.Tensor:
        """How many frames each lane adds."""
        return tf.ones([self.before.environments], tf.int32)

    @property
    def slots(self) -> Rows:
        return Rows.run(self.before.head, self.size)

    @property
    def opens_ring(self) -> tf.Tensor:
        """Whether each lane's first frame is its environment's first since the last clear."""
        return tf.fill([self.before.environments], tf.equal(self.before.adds, 0))

    def back(self, steps: tf.Tensor | int) -> Rows:
        """For each frame, the slot that was filled `steps` (at most the length) adds before it."""
        return Rows.run(self.before.earlier(self.before.head, steps), self.size)

    def longer(self, steps: int) -> "Plan":
        """The same add, to a ring that has room for `steps` more."""
        return dataclasses.replace(
            self, before=self.before.longer(steps), after=self.after.longer(steps)
        )

    def load(self, cell: Cell) -> tf.Tensor:
        """Returns each lane's part of a variable that has an element for each environment."""
        return cell.read()

    def store(self, cell: Cell, values: tf.Tensor) -> None:
        """Sets that part to the value, among one for each frame, of the lane's last frame."""
        cell.assign(values)

    def previous(self, values: tf.Tensor, carried: tf.Tensor) -> tf.Tensor:
        """Gives each frame the value of the one before it. A lane's first frame gets `carried`."""
        return carried

    def since(self, flags: tf.Tensor, carried: tf.Tensor) -> tf.Tensor:
        """Counts the steps since the last flagged frame. A lane's count starts at `carried`."""
        return tf.where(flags, tf.zeros_like(carried), carried)
