"""Turns the checks of a graph that is being copied into its stage's status."""

import contextlib
from collections.abc import Hashable, Iterator

import tensorflow as tf

from tfper._stages import conditions, status
from tfper._stages.places import Place


class Checker:
    """Keeps the status as it stands after the ops that have been copied so far."""

    def __init__(self, place: Place, failures: status.Failures, trainable: set[int]) -> None:
        """`trainable` has the `id` of the handle of each trainable variable."""
        self._place = place
        self._failures = failures
        self._trainable = trainable
        self._checked: set[Hashable] = set()
        self._is_agreed = True
        self.status: tf.Tensor
        self.has_checks = False
        self.has_checked_for_nan = False
        self.is_nested = False
        """Whether the copying is inside a branch or loop."""

    def has_passed(self) -> tf.Tensor:
        return status.has_passed(self.status)

    def check(self, op: tf.Operation, inputs: list[tf.Tensor], only_if: tf.Tensor | None) -> None:
        """Adds the condition of an op that may raise. It counts `only_if` that tensor is true."""
        condition = conditions.condition_of(op, inputs)
        if condition.subject in self._checked:
            return
        holds = condition.holds()
        if only_if is not None:
            holds |= ~only_if
        elif not self.is_nested:
            self._checked.add(condition.subject)
            self.has_checked_for_nan |= condition.is_about_nan
        self._require(holds, condition.message)

    def check_gradients(self, handles: list[tf.Tensor], gradients: list[tf.Tensor]) -> None:
        """Comes before a write to these variables. Replicas have summed their gradients by then."""
        new = [x for x in gradients if ("gradient", x.ref()) not in self._checked]
        if not new or self._trainable.isdisjoint(map(id, handles)):
            return
        if not self.is_nested:
            self._checked.update(("gradient", x.ref()) for x in new)
        if self.has_checked_for_nan:
            self.agree()  # The exchange can still go with that of the gradients.
        is_gpu = not (self._place.on_cpu or self._place.is_tpu)
        holds = conditions.are_finite(new, saves_launches=is_gpu)
        self._require_alike_on_replicas(holds, conditions.GRADIENT_IS_NOT_FINITE)

    def require_same_choice(self, branch: tf.Operation, choice: tf.Tensor) -> None:
        number = tf.cast(tf.cast(tf.reshape(choice, []), tf.bool), tf.int64)
        message = (
            f"The replicas have chosen different branches in {branch.name}, where they sum values. "
            "Let that choice depend only on what all of them share, such as the step counter."
        )
        self._require(tf.equal(self._place.agreed(number), number), message)

    def agree(self) -> None:
        """Gives each replica any other's failure. Within a branch or loop they cannot exchange."""
        if not (self._is_agreed or self.is_nested):
            self.status = self._place.agreed(self.status)
            self._is_agreed = True

    @contextlib.contextmanager
    def inside_body(self, before: tf.Tensor) -> Iterator[None]:
        """Goes around the copying of a branch or loop, which starts with the status `before`."""
        outer_status = self.status
        was_nested = self.is_nested
        self.status = before
        self.is_nested = True
        yield
        self.status = outer_status
        self.is_nested = was_nested

    @contextlib.contextmanager
    def skipping_unless(self, is_taken: tf.Tensor) -> Iterator[None]:
        """Goes around the copying of a branch that always runs, and writes only if it is taken."""
        before = self.status
        had_checked_for_nan = self.has_checked_for_nan
        self.status = tf.where(is_taken, before, status.SKIPPED)
        self.has_checked_for_nan = True  # So that no write waits to be put back at the end.
        yield
        self.status = tf.where(is_taken, self.status, before)
        self.has_checked_for_nan = had_checked_for_nan

    def _require(self, holds: tf.Tensor, message: str) -> None:
        self._require_alike_on_replicas(holds, message)
        self._is_agreed = False

    def _require_alike_on_replicas(self, holds: tf.Tensor, message: str) -> None:
        """Takes a condition that is the same on all replicas, which then need no exchange."""
        own = tf.where(holds, status.PASSED, self._failures.number_of(message))
        self.status = status.first_of([self.status, own])
        self.has_checks = True
