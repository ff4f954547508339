"""The options of a buffer as keywords, for editors and type checkers.

`PrioritizedReplay` documents each option, and has its default.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypedDict

from tfper._inputs.frame_stack import FrameStack
from tfper._types import TensorLike

BetaLike: TypeAlias = TensorLike | Callable[[], TensorLike]
"""A number, a variable, or a callable that returns a number."""


class SamplerOptions(TypedDict, total=False):
    """The options of which each sampler has its own."""

    alpha: float
    beta: BetaLike
    epsilon: float
    seed: int | None
    windows: str | None
    normalize: str
    new_priority: str
    stratified: bool
    prioritization: str
    rerank_period: int | None
    min_priority: float
    period: int
    num_steps: int | None


class SourceOptions(SamplerOptions, total=False):
    """The options that `record` and the loaders take for a new buffer."""

    frame_stack: int | FrameStack | None
    lockstep: bool
    samplers: Mapping[str, SamplerOptions] | None


class BufferOptions(SourceOptions, total=False):
    """All options."""

    autoreset: str | enum.Enum | None
    final_observations: bool | Sequence[str]
