"""The type aliases that the whole package uses."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

Nest: TypeAlias = Any
"""A tensor, array or spec, or dicts, tuples and lists of such, as `tf.nest` takes them."""
TensorLike: TypeAlias = tf.Tensor | tf.Variable | np.ndarray | np.generic | float | Sequence[Any]
"""A number, or numbers in a list, an array, a tensor or a variable."""
Size: TypeAlias = int | tf.Tensor
"""An integer. It is a tensor if it is known only when the graph runs."""
Shape: TypeAlias = Sequence[int | None] | tf.TensorShape
FieldName: TypeAlias = str | int | Sequence[str | int]
"""The name of a top-level field, or a path of names that leads into a nest."""
Effect: TypeAlias = tuple[()] | tf.Tensor
"""The result of a change: `()`, or in a graph for a `tf.compat.v1.Session` a tensor to run."""
Trace: TypeAlias = Any
"""A concrete function. TensorFlow's public type lacks its attributes, such as `graph`."""
