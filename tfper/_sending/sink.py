"""The interface between the senders of frames and a buffer, or a queue that leads to one."""

import abc
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from tfper._inputs import Options
from tfper._types import TensorLike

if TYPE_CHECKING:
    from tfper._sending.sender import Sender


class Chunk(NamedTuple):
    """Frames, in a row for each environment. The last three fields are `[rows, length, ...]`."""

    environments: tuple[int, ...]
    numbers: np.ndarray
    """The number of each row's first frame. A sender counts on from a random number."""
    counts: np.ndarray
    """How many frames each row has, as int32. The rest of the row may be anything."""
    leaves: list[np.ndarray]
    """The flat fields. Those of final observations may follow them."""
    flags: np.ndarray
    """The episode flags that the fields do not show, as int32."""
    priorities: np.ndarray | None = None

    def columns(self, index: tuple[slice | np.ndarray, ...]) -> "Chunk":
        """Returns the chunk in which each `[rows, length, ...]` array is `array[index]`."""
        return self._replace(
            leaves=[leaf[index] for leaf in self.leaves],
            flags=self.flags[index],
            priorities=None if self.priorities is None else self.priorities[index],
        )


class Successor(NamedTuple):
    """How the next observer goes on with the stream of an environment."""

    number: int
    flags: int


class Sink(abc.ABC):
    """Takes chunks, and knows the senders that may have steps waiting."""

    is_remote: bool

    def __init__(self, options: Options) -> None:
        self.options = options
        self.lock = threading.RLock()
        self.senders: weakref.WeakSet[Sender] = weakref.WeakSet()
        self.left_behind: list[Chunk] = []
        """The steps that waited in senders which have been deleted."""
        self.handed_on: dict[int, Successor] = {}
        """What closed observers have left for the next one, by environment."""
        self.step_fields = options.step_fields()
        """The names of the user's own fields that boundary frames lack."""
        self.actions: set[int] = set()
        """The least and largest discrete actions of each source, to check an agent against."""
        self.was_float64: list[bool] = []
        """Which flat observations and actions the latest source gave as float64, for an export."""

    @abc.abstractmethod
    def indices(self, environments: TensorLike | None) -> tuple[int, ...]:
        """Checks a source's argument `environments`, and returns those that it stands for."""

    @abc.abstractmethod
    def receive(self, chunk: Chunk, is_resumable: bool = False) -> None:
        """Takes all frames, or raises an error and takes none. It may change the flags.

        With `is_resumable`, a chunk may come again after an interrupt, and no frame is added twice.
        """

    @abc.abstractmethod
    def count_clears(self) -> int:
        """Returns how often the buffer has been cleared or restored.

        A clear inside a graph is noticed only here. This then drops the steps that were waiting.
        So a sender calls it before each write, also where it does not need the number.
        """

    def break_streams(self, environments: Sequence[int]) -> None:  # noqa: B027
        """Tells the buffer of a break at once, where it can. The next chunk would do so too."""

    def follows(self, chunk: Chunk) -> np.ndarray:
        """Whether each row of a chunk is known to follow from its environment's newest frame."""
        return np.zeros(len(chunk.environments), bool)

    def expect(self, chunk: Chunk, follows: np.ndarray) -> None:  # noqa: B027
        """Takes over what `follows` said of the sink that this one is a copy of."""

    def declare(
        self,
        *,
        step_fields: Iterable[str] = (),
        actions: Iterable[int] = (),
        was_float64: Sequence[bool] = (),
    ) -> None:
        """Takes note of what a source knows of its frames. See the attributes of these names."""
        self.step_fields.update(step_fields)
        self.actions.update(actions)
        if was_float64:
            self.was_float64 = list(was_float64)

    def flush(self, environments: Sequence[int] | None = None) -> list["Sender"]:
        """Adds the steps that wait for some environments, or all. Returns their senders."""
        with self.lock:
            self.count_clears()
            while self.left_behind:
                self.receive(self.left_behind.pop(0))
            senders = list(self.senders)
            if environments is not None:
                named = set(environments)
                senders = [sender for sender in senders if named.intersection(sender.environments)]
            for sender in senders:
                sender.flush()
            return senders

    def end_episodes(self, environments: Sequence[int]) -> None:
        """Adds the steps that wait, and tells their senders that new episodes begin."""
        with self.lock:
            for sender in self.flush(environments):
                sender.break_off(np.isin(sender.environments, environments))
            for index in self.handed_on.keys() & environments:
                self.handed_on[index] = Successor(self.handed_on[index].number + 1, flags=0)
            self.break_streams(environments)


class Target(Protocol):
    """A buffer, or the writer of an inbox: what a user hands to a source."""

    @property
    def _sink(self) -> Sink: ...


def sink_of(target: Target) -> Sink:
    return target._sink
