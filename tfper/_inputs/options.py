"""The checked options of a buffer."""

import dataclasses

from tfper._inputs import checks
from tfper._inputs.fields import Fields
from tfper._math import levels

EPISODE_FIELDS = ("step_type", "next_step_type", "discount")


@dataclasses.dataclass(unsafe_hash=True)
class Options:
    """The arguments of `PrioritizedReplay`, checked and with every default filled in.

    Buffers with equal options share their programs. So what merely starts a variable off takes no
    part in the comparison. The names of parts are checked where they are looked up.
    """

    fields: Fields
    batch_size: int
    max_length: int
    alpha: float = dataclasses.field(compare=False)
    epsilon: float = dataclasses.field(compare=False)
    seed: int = dataclasses.field(compare=False)
    windows: str | None
    normalize: str
    new_priority: str
    stratified: bool
    prioritization: str
    rerank_period: int | None
    min_priority: float
    period: int
    frame_stack: int | None

    def __post_init__(self) -> None:
        for name in ("batch_size", "max_length", "period"):
            setattr(self, name, checks.positive_int(name, getattr(self, name)))
        for name in ("rerank_period", "frame_stack"):
            if getattr(self, name) is not None:
                setattr(self, name, checks.positive_int(name, getattr(self, name)))
        for name in ("alpha", "epsilon", "min_priority"):
            setattr(self, name, checks.non_negative(name, getattr(self, name)))
        self.seed = checks.seed(self.seed)
        checks.choice("windows", self.windows, (None, "n_step", "in_episode", "any"))
        checks.choice("normalize", self.normalize, ("batch", "buffer"))
        checks.choice("new_priority", self.new_priority, ("max_seen", "max_stored"))
        checks.choice("stratified", self.stratified, (True, False))
        self.stratified = bool(self.stratified)
        if self.capacity > levels.MAX_CAPACITY:
            raise ValueError(
                f"The capacity, batch_size * max_length, must be at most 2^30, not {self.capacity}."
            )
        self._check_episode_fields()
        if self.frame_stack:
            self._check_stack()

    @property
    def capacity(self) -> int:
        return self.batch_size * self.max_length

    def _check_episode_fields(self) -> None:
        has_episodes = all(self.fields.index(name) is not None for name in EPISODE_FIELDS)
        self.windows = self.windows or ("n_step" if has_episodes else "any")
        if not has_episodes and (self.frame_stack or self.windows != "any"):
            option = "frame_stack" if self.frame_stack else f"windows={self.windows!r}"
            raise ValueError(
                f"{option} needs a data_spec with the top-level fields "
                f"{', '.join(EPISODE_FIELDS)}. Add them, or leave the option out."
            )

    def _check_stack(self) -> None:
        index = self.fields.index("observation")
        if index is None or self.fields.specs[index].shape[-1:] != [self.frame_stack]:
            raise ValueError(
                f"frame_stack={self.frame_stack} needs a data_spec whose top-level field "
                f"observation is one tensor with a last axis of {self.frame_stack}."
            )
