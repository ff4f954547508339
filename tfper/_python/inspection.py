"""Traces a schedule on its own, to find out where its value comes from."""

import enum
import inspect
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfper._types import TensorLike, Trace
from tfper._xla import internals

Schedule = Callable[[], Any]

_WITHOUT_EFFECTS = {"Assert", "ReadVariableOp", "ResourceGather", "ResourceGatherNd"}
_WITHOUT_EFFECTS |= {"Case", "If", "StatefulPartitionedCall", "While"}
"""TensorFlow counts these as stateful. The last four only hold other ops."""


class Source(enum.Enum):
    PYTHON = "Its trace is a constant"
    EAGER_MODE = "It cannot be traced, as when it calls `variable.numpy()`"
    VARIABLES = "Its trace reads variables, and has no other state"
    OTHER = "It is a literal, is no number, or has random ops, writes or tensors of the graph"

    @property
    def needs_host(self) -> bool:
        return self in (Source.PYTHON, Source.EAGER_MODE)


class Inspection(NamedTuple):
    source: Source
    trace: Trace = None


def inspect_schedule(schedule: Schedule) -> Inspection:
    trace = _trace(schedule, autograph=False)
    if trace is None:
        converted = _trace(schedule, autograph=True)
        is_schedule = converted is None or _gives_only_a_number(converted)
        return Inspection(Source.EAGER_MODE if is_schedule else Source.OTHER)
    if _is_literal(schedule) or not _gives_only_a_number(trace):
        return Inspection(Source.OTHER)
    if not any(x.dtype == tf.resource for x in trace.captured_inputs):
        return Inspection(Source.PYTHON)
    result = trace.structured_outputs
    can_be_fed = result.dtype.is_floating and result.shape.is_fully_defined()
    return Inspection(Source.VARIABLES if can_be_fed else Source.OTHER, trace)


def _trace(schedule: Schedule, autograph: bool) -> Trace | None:
    """Returns None if it needs eager mode."""

    def number() -> tf.Tensor | None:
        return tensor_if_number(schedule())

    try:
        with internals.without_op_callbacks():
            return tf.function(number, autograph=autograph).get_concrete_function()
    except (AttributeError, NotImplementedError, TypeError, ValueError):
        return None


def _gives_only_a_number(trace: Trace) -> bool:
    """Whether the host could call the function in the place of the graph."""
    has_effects = bool(internals.stateful_ops(trace) - _WITHOUT_EFFECTS)
    captures = [x for x in trace.captured_inputs if x.dtype != tf.resource]
    needs_graph = any(map(tf.is_symbolic_tensor, captures))
    return trace.structured_outputs is not None and not (has_effects or needs_graph)


def _is_literal(schedule: Schedule) -> bool:
    """Whether it refers to nothing that could change, as in `lambda: tf.constant(0.5)`."""
    if getattr(schedule, "__name__", None) != "<lambda>" or not inspect.isfunction(schedule):
        return False
    has_inner_code = any(map(inspect.iscode, schedule.__code__.co_consts))
    if has_inner_code or schedule.__closure__ or schedule.__defaults__ or schedule.__kwdefaults__:
        return False
    return all(value is tf for value in inspect.getclosurevars(schedule).globals.values())


@tf.autograph.experimental.do_not_convert
def tensor_if_number(value: Any) -> tf.Tensor | None:
    """Arrays count too, and so do the variables of Keras 3."""
    is_numpy = isinstance(value, np.ndarray | np.generic)
    is_list = isinstance(value, list | tuple) and all(isinstance(x, numbers.Real) for x in value)
    is_tensor = isinstance(value, tf.Tensor) or hasattr(value, "assign")
    is_number = isinstance(value, numbers.Real) or is_numpy or is_tensor or (is_list and value)
    return as_tensor(value) if is_number else None


def as_tensor(value: TensorLike) -> tf.Tensor:
    """A Python integer becomes a float, since `max(0, x)` may give either."""
    if tf.is_tensor(value) or hasattr(value, "assign"):
        return tf.convert_to_tensor(value)
    array = np.asarray(value)
    return tf.constant(array if array.dtype == bool else array.astype(np.float32))
