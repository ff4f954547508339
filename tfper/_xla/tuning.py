"""What differs between the programs for a CPU and those for a GPU or TPU.

A CPU pays for cache misses and for threads that hand work over. An accelerator pays for kernel
launches, and for each time that the host must wait to decide on a loop.
"""

import contextlib
import contextvars
import dataclasses
import os
from collections.abc import Iterator

import tensorflow as tf

from tfper._xla import internals


@dataclasses.dataclass(frozen=True)
class Tuning:
    on_cpu: bool
    fanout_bits: int
    """A node of a tree has `2 ** fanout_bits` children."""
    gathers_in_branch: bool = False
    """Whether a small gather needs a branch to stay on one thread. See `ops.gathered`."""
    nodes_per_scattered_row: int = 4
    """This many consecutive nodes are recomputed in the time of one scattered write."""
    writes_per_turn: int = 8
    """How far a loop of single writes is unrolled."""
    top_levels_in_loop: int = 2
    """How many levels at the top of a tree a loop recomputes, on a CPU. TensorFlow 2.22 copies
    an array if a program's last two writes to it are outside loops and each follow a read."""
    merged: bool = False
    """Whether the ops being traced will be part of one kernel. See `kernels.one`."""


ACCELERATOR = Tuning(on_cpu=False, fanout_bits=5)
CPU = Tuning(on_cpu=True, fanout_bits=2)
if internals.LAUNCHES_EACH_KERNEL:
    # Fewer levels make fewer launches. A turn of over 8 kernels would also pay for a scheduler.
    CPU = Tuning(
        on_cpu=True,
        fanout_bits=3,
        gathers_in_branch=True,
        nodes_per_scattered_row=16,
        writes_per_turn=4,
        top_levels_in_loop=0,
    )
CURRENT = contextvars.ContextVar("tuning", default=CPU)
"""The tuning of the program that is being traced."""


@contextlib.contextmanager
def using(tuning: Tuning) -> Iterator[None]:
    token = CURRENT.set(tuning)
    try:
        yield
    finally:
        CURRENT.reset(token)


def for_device(device: str) -> Tuning:
    forced = os.environ.get("TFPER_TUNE_FOR", "")
    if forced not in ("", "accelerator"):
        raise ValueError(f'TFPER_TUNE_FOR must be "accelerator" or unset, not {forced!r}.')
    on_cpu = tf.DeviceSpec.from_string(device).device_type in ("CPU", None)
    return CPU if on_cpu and not forced else ACCELERATOR
