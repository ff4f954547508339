"""The checked options of a buffer."""

import dataclasses
import functools
import re
import warnings
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfper._inputs import checks
from tfper._inputs.fields import Fields
from tfper._inputs.frame_stack import as_stack, resolve
from tfper._inputs.leaves import Leaf
from tfper._math import levels

_WINDOWS = (None, "transitions", "n_step", "in_episode", "padded", "any")
_TRAJECTORY_FIELDS = ("step_type", "next_step_type", "discount")
_GYMNASIUM_FIELDS = ("terminated", "truncated")
_AUTORESET_MODES = {"NEXT_STEP": "next_step", "SAME_STEP": "same_step", "DISABLED": "same_step"}
"""By the names in Gymnasium's `AutoresetMode`."""
_EPISODE_FIELD = re.compile(
    r"(?i)(is_|not_|next_)?(done|terminal|terminated|termination|truncated|truncation|timeout)s?"
    r"|is_first|is_last|episode_(start|end)s?|(next_)?step_type"
)
_Check = Callable[[str, Any], Any]
"""Maps an option's name and value to the value to keep, or raises."""


def _option(check: _Check, per_sampler: bool = False, compare: bool = True) -> Any:
    """Declares an option. With `per_sampler`, each of a buffer's samplers has its own value."""
    return dataclasses.field(compare=compare, metadata={"check": check, "per_sampler": per_sampler})


def _one_of(*choices: object) -> _Check:
    return functools.partial(checks.choice, choices=choices)


def _size_or_none(name: str, value: object) -> int | None:
    return None if value is None else checks.positive_int(name, value)


def _flag_or_names(name: str, value: object) -> bool | tuple[str, ...]:
    if isinstance(value, list | tuple) and all(isinstance(field, str) for field in value):
        return tuple(sorted({*value})) or False
    if value not in (True, False):
        raise ValueError(f"{name} must be True, False or a list of names of fields, not {value!r}.")
    return bool(value)


def _autoreset(name: str, value: Any) -> str | None:
    value = _AUTORESET_MODES.get(getattr(value, "name", ""), value)
    return checks.choice(name, value, (None, "next_step", "same_step"))


@dataclasses.dataclass(unsafe_hash=True)
class Options:
    """The arguments of `PrioritizedReplay`, checked and with every default filled in.

    It describes a buffer, and can be pickled. Buffers with equal options share their programs. So
    the options that only give a variable its initial value take no part in the comparison.
    """

    fields: Fields
    batch_size: int = _option(checks.positive_int)
    max_length: int = _option(checks.positive_int)
    alpha: float = _option(checks.non_negative, per_sampler=True, compare=False)
    epsilon: float = _option(checks.non_negative, per_sampler=True, compare=False)
    seed: int = _option(checks.seed, per_sampler=True, compare=False)
    windows: str | None = _option(_one_of(*_WINDOWS), per_sampler=True)
    normalize: str = _option(_one_of("batch", "buffer"), per_sampler=True)
    new_priority: str = _option(_one_of("max_seen", "max_stored"), per_sampler=True)
    stratified: bool = _option(_one_of(True, False), per_sampler=True)
    prioritization: str = _option(lambda _, rule: rule, per_sampler=True)  # `Sampler` checks it.
    rerank_period: int | None = _option(_size_or_none, per_sampler=True)
    min_priority: float = _option(checks.non_negative, per_sampler=True)
    period: int = _option(checks.positive_int, per_sampler=True)
    num_steps: int | None = _option(_size_or_none, per_sampler=True)
    frame_stack: Any = _option(lambda _, stack: stack)  # It is checked against the fields, below.
    autoreset: str | None = _option(_autoreset)
    lockstep: bool = _option(_one_of(True, False))
    final_observations: bool | tuple[str, ...] = _option(_flag_or_names)
    samplers: tuple[tuple[str, "Options"], ...] = ()
    """The names and options of the samplers beside the buffer's own, sorted by name."""
    unread_episode_field: str | None = dataclasses.field(default=None, compare=False)
    """A field such as `done`, if `windows` was left out and tfper cannot see episodes."""
    filled_in: set[str] = dataclasses.field(default_factory=set, compare=False)
    """Which of `seed` and `windows` were left at None, and have been given a value here."""

    def __post_init__(self) -> None:
        self.filled_in = {name for name in ("seed", "windows") if getattr(self, name) is None}
        for name, check in CHECKS.items():
            setattr(self, name, check(name, getattr(self, name)))
        if self.capacity > levels.MAX_CAPACITY:
            raise ValueError(f"batch_size * max_length must be at most 2^30, not {self.capacity}.")
        if self.num_steps and self.num_steps > self.max_length:
            raise ValueError(
                f"num_steps > max_length ({self.num_steps} > {self.max_length}). Raise max_length."
            )
        self._check_episodes()
        if self.frame_stack is not None:
            self.frame_stack = resolve(as_stack(self.frame_stack), self.fields)

    @property
    def capacity(self) -> int:
        return self.batch_size * self.max_length

    @property
    def episode_fields(self) -> tuple[str, ...]:
        """The top-level fields that tell of episodes."""
        return _GYMNASIUM_FIELDS if self.autoreset else _TRAJECTORY_FIELDS

    @property
    def discount_field(self) -> int | None:
        """The index of a `Trajectory`'s discount. A Gymnasium stream has none."""
        return None if self.autoreset else self.fields.paths.index(("discount",))

    @property
    def stored_autoreset(self) -> str | None:
        """The value of `autoreset` that describes the stored frames. `Trajectory`s have None."""
        return "next_step" if self.final_observations else self.autoreset

    @property
    def follows_episodes(self) -> bool:
        others = any(options.follows_episodes for _, options in self.samplers)
        return self.windows != "any" or self.frame_stack is not None or others

    @property
    def final_names(self) -> tuple[str, ...]:
        """The top-level fields that adds bring under `final_observations`."""
        if isinstance(self.final_observations, tuple):
            return self.final_observations
        return ("observation",) if self.final_observations else ()

    @property
    def final_indices(self) -> list[int]:
        return [index for name in self.final_names for index in self.fields.select([name]) or ()]

    def ends(self, leaves: Sequence[Leaf], outer: Sequence[int]) -> np.ndarray:
        """Whether each step ends its episode, under `autoreset`. It needs eager mode.

        `leaves` are the flat fields of the steps, with the leading axes `outer`.
        """
        terminated = leaves[self.fields.paths.index(("terminated",))]
        truncated = leaves[self.fields.paths.index(("truncated",))]
        return np.logical_or(np.reshape(terminated, outer), np.reshape(truncated, outer))

    def step_fields(self) -> set[str]:
        """Returns the user's own fields that `final_observations` leaves out of boundary frames."""
        names = {path[0] for path in self.fields.paths} if self.final_observations else set()
        return names - {*self.final_names, "action", "reward", *_GYMNASIUM_FIELDS}

    def refuse_unread_episodes(self) -> None:
        """Raises before frames are joined across ends of episodes that the user may count on."""
        if name := self.unread_episode_field:
            raise ValueError(
                f"This would cross the ends of episodes, since the field {name!r} is not read. "
                "Give data_spec the top-level bool fields terminated and truncated, and pass the "
                'option autoreset. If episodes may be crossed, pass windows="any".'
            )

    def for_sampler(self, name: str, settings: dict[str, Any]) -> "Options":
        """Returns the options of another sampler over the same frames."""
        if settings["seed"] is None:  # Its numbers are its own, and the buffer's seed fixes them.
            settings["seed"] = self.seed + 1 + zlib.crc32(name.encode())
        settings |= {
            "autoreset": self.stored_autoreset,
            "frame_stack": None,
            "final_observations": False,
        }
        return dataclasses.replace(self, **settings, samplers=(), unread_episode_field=None)

    def _check_episodes(self) -> None:
        specs = dict(zip(self.fields.paths, self.fields.specs, strict=True))
        ends = [specs.get((name,)) for name in _GYMNASIUM_FIELDS]
        has_flags = all(s and s.dtype == tf.bool and s.shape.num_elements() == 1 for s in ends)
        if self.autoreset and not has_flags:
            raise ValueError(
                "autoreset needs a data_spec with the top-level fields terminated and truncated, "
                "each tf.TensorSpec([], tf.bool). Add them, or leave the option out."
            )
        has_episodes = all((name,) in specs for name in self.episode_fields)
        if not has_episodes and self.windows is None:
            names = [key for path in self.fields.paths for key in path if isinstance(key, str)]
            self.unread_episode_field = next(filter(_EPISODE_FIELD.fullmatch, names), None)
        self.windows = self.windows or ("n_step" if has_episodes else "any")
        if self.follows_episodes and not has_episodes:
            option = "frame_stack" if self.windows == "any" else f"windows={self.windows!r}"
            raise ValueError(
                f"{option} needs a data_spec with the top-level fields step_type, next_step_type "
                "and discount, or with terminated and truncated and the option autoreset. Add "
                "them, or leave the option out."
            )
        if self.final_observations:
            self._check_final_observations()
        if self.windows == "transitions":
            self._check_transitions()
        if self.windows == "in_episode" and self.period > 1:
            warnings.warn(
                'windows="in_episode" with a period never draws most ends of episodes, nor any '
                'episode shorter than a window. Use windows="padded".',
                stacklevel=4,
            )

    def _check_transitions(self) -> None:
        if self.period != 1:
            raise ValueError(
                f'period is {self.period}, but under windows="transitions" every step is drawn. '
                'Leave it out, or use windows="padded".'
            )
        if self.num_steps is not None:
            raise ValueError(
                'num_steps cannot be fixed under windows="transitions", where any length is free. '
                "Leave it out, and pass n_step to sample_transitions or num_steps to sample."
            )
        if self.discount_field is None:
            return
        shape = self.fields.specs[self.discount_field].shape
        if shape.num_elements() != 1:
            raise ValueError(
                f'windows="transitions" needs one discount for each frame, but data_spec gives it '
                f'the shape {shape}. Make it a scalar, or use windows="n_step".'
            )

    def _check_final_observations(self) -> None:
        if self.autoreset != "same_step" or self.windows == "any":
            raise ValueError(
                'final_observations=True needs autoreset="same_step", and windows other than '
                '"any". Other streams bring their last observations as frames of their own.'
            )
        for name in self.final_names:
            if name in _GYMNASIUM_FIELDS or not any(p[:1] == (name,) for p in self.fields.paths):
                raise ValueError(
                    f"final_observations needs a data_spec with the top-level field {name}, which "
                    "must come with an observation. Pass a list of the names of such fields."
                )
        self.lockstep = False


_FIELDS = [field for field in dataclasses.fields(Options) if field.metadata]
CHECKS = {f.name: f.metadata["check"] for f in _FIELDS}
SAMPLER_OPTIONS = "beta", *[f.name for f in _FIELDS if f.metadata["per_sampler"]]
"""`beta` is no field of `Options`, since shared programs would keep a user's schedule alive."""
