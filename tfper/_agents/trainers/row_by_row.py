"""Applies to each element a loss that would average or sum them all, as those of Keras do."""

import functools

import numpy as np
import tensorflow as tf

from tfper._python.overrides import Function
from tfper._xla import internals


class RowByRow:
    """The mean of its result is what the loss gives for the whole batch."""

    def __init__(self, loss: Function) -> None:
        self.loss = loss
        self._each = tf.function(functools.partial(_apply_to_each, loss), autograph=False)
        with internals.eager_mode():
            self._is_sum = _is_sum(loss)

    def __call__(self, targets: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
        losses = self._each(targets, predictions)
        return losses * tf.cast(tf.size(losses), losses.dtype) if self._is_sum else losses


def _apply_to_each(loss: Function, targets: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
    shape = tf.shape(predictions)
    columns = [tf.reshape(x, [-1, 1]) for x in (tf.broadcast_to(targets, shape), predictions)]
    try:
        losses = tf.vectorized_map(lambda pair: loss(*pair), columns, fallback_to_while_loop=False)
    except ValueError:  # An op has no vectorized form. XLA could not compile that fallback's loop.
        losses = tf.map_fn(lambda pair: loss(*pair), columns, fn_output_signature=predictions.dtype)
    return tf.reshape(losses, shape)


def _is_sum(loss: Function) -> bool:
    """Tries the loss on two rows. It raises unless that gives their mean or their sum."""
    targets = tf.constant([1.0, 4.0])
    predictions = tf.constant([0.5, 0.25])
    both = loss(targets, predictions)
    each = [loss(targets[row : row + 1], predictions[row : row + 1]) for row in range(2)]
    if np.isclose(both, np.mean(each)):
        return False
    if np.isclose(both, np.sum(each)):
        return True
    raise ValueError(
        "td_errors_loss_fn is neither a mean nor a sum over the rows, so they cannot be weighted. "
        "Pass an element-wise loss, such as common.element_wise_huber_loss."
    )
