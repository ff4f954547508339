"""The interface of a storage."""

import abc
from collections.abc import Sequence

import tensorflow as tf

from tfper._episodes.marks import Steps
from tfper._storage.tables import Table
from tfper._writing.plans import Plan
from tfper._writing.ring import Ring


class Storage(abc.ABC):
    """Holds frames, each given as the flat list of its fields."""

    tables: list[Table]
    """What holds them. Only an add changes these."""

    demand: str | None = None
    """What a frame must be like to come back as it went in, if not all are."""

    @abc.abstractmethod
    def add(self, plan: Plan, values: Sequence[tf.Tensor], steps: Steps | None) -> None: ...

    @abc.abstractmethod
    def read(self, ring: Ring, slots: tf.Tensor, valid: tf.Tensor) -> list[tf.Tensor]:
        """Returns the fields of a vector of slots, or zeros where `valid` does not hold."""

    def misfits(self, plan: Plan, values: Sequence[tf.Tensor], steps: Steps | None) -> tf.Tensor:
        """Which frames of an add would not meet the demand."""
        return tf.zeros([plan.size], tf.bool)

    def num_broken(self) -> tf.Tensor:
        """How many frames were added that did not meet the demand."""
        return tf.zeros([], tf.int64)
