"""Support for `tf.compat.v1.Session`, which runs an op only if a fetched result depends on it."""

import tensorflow as tf

from tfper._types import Nest
from tfper._xla import ops


def in_use() -> bool:
    """Whether the caller is building a graph for a session."""
    return not tf.executing_eagerly() and not tf.compat.v1.executing_eagerly_outside_functions()


def after(effects: Nest, results: Nest = ()) -> Nest:
    """Returns `results`, such that a session which fetches them also runs `effects`.

    For a session, empty results become a tensor. An op will not do, since a `tf.function` cannot
    return one.
    """
    if not in_use():
        return results
    with tf.control_dependencies(tf.nest.flatten(effects)):
        return ops.map_leaves(tf.identity, results if tf.nest.flatten(results) else True)
