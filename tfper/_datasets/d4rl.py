"""Reads arrays that hold all episodes end to end, as D4RL and its successors save them."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Unpack

import numpy as np

from tfper._buffer.replay import PrioritizedReplay
from tfper._datasets import episodes, loader, rlds
from tfper._datasets.episodes import Episode, Totals, map_arrays
from tfper._inputs import checks
from tfper._inputs.keywords import SourceOptions
from tfper._types import Nest

_REQUIRED = "observations", "actions", "rewards"
# The usual spellings. `_ENDS` are terminals and time limits alike. `_MASKS` are 0 at terminals.
_TERMINALS = "terminals", "terminal", "terminations", "termination", "terminated", "is_terminal"
_TIMEOUTS = "timeouts", "timeout", "truncations", "truncated", "truncation"
_ENDS = "dones", "done", "dones_float", "episode_terminals", "episode_ends", "is_last"
_STARTS = "episode_starts", "is_first"
_MASKS = "masks", "mask", "not_dones", "not_done", "discounts", "discount"
_RLDS = {"is_first", "is_last", "is_terminal", "discount"}
_ROWS_AT_ONCE = 4096


def from_d4rl(
    source: Mapping[str, Any],
    max_length: int | None = None,
    *,
    replay: PrioritizedReplay | None = None,
    environment: int = 0,
    extras: Iterable[str] = (),
    episode_length: int | None = None,
    last_step: str | None = None,
    **options: Unpack[SourceOptions],
) -> PrioritizedReplay:
    """Like `from_minari`, for arrays that hold all episodes end to end, as D4RL's do.

    An episode ends where a flag says so, and where the next observation is not that of the next
    row. Without `next_observations`, the step that hits a time limit cannot be drawn.

    Args:
      source: A dict, an HDF5 file or an .npz file with `observations`, `actions` and `rewards`,
        and maybe `next_observations`, `terminals`, `timeouts` and other usual flags.
      extras: More arrays to keep as fields, each with its `next_<name>` if there is one. Others
        with a row for each step get one warning.
      episode_length: Ends an episode after this many steps, where `source` has no flag for that.
      last_step: It matters only if the flags are those of RLDS: `is_first`, `is_last` and
        `is_terminal`. It says whether a row with `is_last` is an "observation" or a "transition",
        as for `from_rlds`.
    """
    if missing := [name for name in _REQUIRED if name not in source]:
        raise ValueError(
            f"source has no {missing[0]}, only {', '.join(sorted(source)[:8])}. It needs "
            f"{', '.join(_REQUIRED)}, each with all episodes end to end. Rename or join the arrays."
        )
    checks.choice("last_step", last_step, (None, "observation", "transition"))
    if "valids" in source:
        raise ValueError("source has valids, as in OGBench. Load it with compact_dataset=False.")
    arrays = _Arrays(source, extras)

    ends = _ends(arrays.flags, arrays.extras, arrays.count)
    if arrays.has_next_observations:
        mark_jumps = functools.partial(_mark_jumps, ends.is_last)
        map_arrays(mark_jumps, arrays.by_name["observations"], arrays.by_name["next_observations"])
    elif arrays.count and not ends.is_last.any() and episode_length is None:
        raise ValueError(
            "source marks no end of an episode and has no next_observations. Pass episode_length, "
            f"which is {arrays.count} if it is one episode. Its unread arrays are "
            f"{sorted(arrays.left_out)}."
        )
    episodes.warn_of(arrays.left_out)
    if episode_length is not None:
        _mark_every(ends.is_last, checks.positive_int("episode_length", episode_length))

    is_final_row = np.arange(arrays.count) == arrays.count - 1
    all_rows = episodes.slices(ends.is_last | is_final_row)
    last_observations = len(all_rows) if arrays.has_next_observations else 0
    totals = Totals(episodes=len(all_rows), frames=arrays.count + last_observations)
    all_episodes = (arrays.episode(rows, ends, last_step) for rows in all_rows)
    return loader.load(all_episodes, max_length, replay, environment, options, totals)


class _Ends(NamedTuple):
    """A bool for each row."""

    is_terminal: np.ndarray
    is_last: np.ndarray
    """Whether the row is the last of its episode."""


class _Arrays:
    """The arrays of a source, sorted by what they are for. Those in a file stay there."""

    def __init__(self, source: Mapping[str, Any], extras: Iterable[str]) -> None:
        self.count = len(np.atleast_1d(source["rewards"]))
        others = dict(_other_arrays(source))
        extras = episodes.check_extras(extras, {*others, *source})
        self.extras = [name for name in extras if name not in _REQUIRED]  # Those are kept anyway.

        # Diffusion Policy's `episode_ends` has no flags, but the index after each episode.
        stops = np.asarray(others.get("episode_ends", []))
        if stops.size and self.count > 1 and stops.max() == self.count:
            others["episode_ends"] = np.isin(np.arange(self.count) + 1, stops)
        self.flags = _flags(others, self.extras)

        self.has_next_observations = "next_observations" in source
        self._with_next: list[str] = []
        """The arrays that have a `next_<name>`, which gives them a row after an episode's end."""
        if self.has_next_observations:
            self._with_next = [x for x in ("observations", *self.extras) if f"next_{x}" in source]

        used = {*_REQUIRED, *self.extras, *self.flags, *[f"next_{x}" for x in self._with_next]}
        self.left_out: set[str] = set()
        self.by_name: dict[str, Nest] = {}
        for name in sorted(used):
            values = others[name] if name in others else source[name]
            self.by_name[name] = _checked(name, values, self.count, self.left_out)
        for name, values in others.items():
            is_used = name in used or name.split("/")[0] in used
            if not is_used and values.shape[:1] == (self.count,):
                self.left_out.add(name)

    def episode(self, rows: slice, ends: _Ends, last_step: str | None) -> Episode:
        extras = {name: self._read(name, rows) for name in self.extras}
        observation = self._read("observations", rows)
        action = self._read("actions", rows)
        reward = self._read("rewards", rows)
        has_flags_of_rlds = "is_last" in self.flags and self.flags.keys() <= _RLDS
        if has_flags_of_rlds and not self.has_next_observations:
            steps = {name: np.asarray(values[rows]) for name, values in self.flags.items()}
            steps |= {"observation": observation, "action": action, "reward": reward, **extras}
            where = f"In the episode from row {rows.start}, "
            return rlds.episode_of(steps, where, self.extras, last_step)
        return Episode(
            observation=observation,
            action=action,
            reward=episodes.column(reward),
            terminated=ends.is_terminal[rows],
            truncated=ends.is_last[rows] & ~ends.is_terminal[rows],
            extras=extras,
            has_last_observation=self.has_next_observations,
        )

    def _read(self, name: str, rows: slice) -> Nest:
        values = map_arrays(lambda x: np.asarray(x[rows]), self.by_name[name])
        if name not in self._with_next:
            return values
        last = map_arrays(lambda x: x[rows.stop - 1 : rows.stop], self.by_name[f"next_{name}"])
        return map_arrays(_joined, values, last)


def _other_arrays(group: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the path and values of each array but the observations, actions and rewards."""
    for name in group.keys() - {*_REQUIRED, "next_observations"}:
        with contextlib.suppress(ValueError):  # An .npz file does not unpickle its objects.
            values = group[name]
            if isinstance(values, Mapping):
                yield from _other_arrays(values, f"{prefix}{name}/")
            else:
                yield f"{prefix}{name}", values if hasattr(values, "shape") else np.asarray(values)


def _flags(others: dict[str, Any], extras: list[str]) -> dict[str, Any]:
    """Returns the arrays that tell of episodes.

    An array that `extras` names is data, and no flag. Only a discount may be both. Beside an array
    of terminals, a mask in `extras` is clearly data. Any other such name could be either.
    """
    flags = {n: x for n, x in others.items() if n in _TERMINALS + _TIMEOUTS + _ENDS + _STARTS}
    flags |= {n: x for n, x in others.items() if n in _MASKS and x.shape[1:] in ((), (1,))}
    data = (set(extras) & flags.keys()) - {"discount", "discounts"}
    has_terminals = any(name in flags and name not in data for name in _TERMINALS)
    unclear = sorted((data - {"mask", "masks"}) if has_terminals else data)
    if unclear:
        raise ValueError(
            f"extras has {unclear[0]!r}, which is also a usual name of a flag. Rename the array to "
            "keep it as data. If it is that flag too, keep it under both names."
        )
    return {name: values for name, values in flags.items() if values.shape and name not in data}


def _checked(name: str, nest: Nest, count: int, left_out: set[str]) -> Nest:
    """Returns a nest of arrays without its text. Those in a file stay there."""

    def check(values: Any) -> Any:
        values = values if hasattr(values, "shape") else np.asarray(values)
        if values.shape[:1] != (count,):
            raise ValueError(f"{name} has shape {values.shape}, but {count} steps need a row each.")
        return values

    return map_arrays(check, episodes.without_text(nest, name, left_out))


def _ends(flags: dict[str, Any], extras: list[str], count: int) -> _Ends:
    def any_of(names: tuple[str, ...]) -> np.ndarray:
        """Whether any of these flags is set in each row. A mask counts as set where it is 0."""
        found = np.zeros(count, bool)
        for name in flags.keys() & names:
            values = episodes.column(flags[name])
            if values.ndim != 1:
                raise ValueError(f"{name} must have one number for each step, not {values.shape}.")
            found |= episodes.terminals_of(name, values, extras) if name in _MASKS else values != 0
        return found

    ends = any_of(_TERMINALS + _TIMEOUTS + _ENDS)
    ends[:-1] |= any_of(_STARTS)[1:]
    if flags.keys() & _MASKS:  # A mask overrules `terminals`, which in OGBench marks every end.
        is_terminal = any_of(_MASKS)
        return _Ends(is_terminal, is_last=ends if ends.any() else is_terminal.copy())
    if flags.keys() & _TERMINALS:
        return _Ends(any_of(_TERMINALS), ends)
    names = sorted((flags.keys() & _ENDS) - {"is_last"})
    if names and not flags.keys() & _TIMEOUTS:
        warnings.warn(
            f"source has only {names[0]}, so each end counts as a terminal, even at a time limit. "
            "Add an array timeouts if it has those, or name the array terminals if it has none.",
            stacklevel=3,
        )
    return _Ends(any_of(_ENDS) & ~any_of(_TIMEOUTS), ends)


def _mark_every(ends: np.ndarray, length: int) -> None:
    """Sets `ends` wherever an episode has had `length` steps."""
    for start, stop in itertools.pairwise([0, *np.flatnonzero(ends) + 1, len(ends)]):
        ends[start + length - 1 : stop : length] = True


def _mark_jumps(ends: np.ndarray, observations: np.ndarray, next_observations: np.ndarray) -> None:
    """Sets `ends` where a row's next observation is not the observation of the next row."""
    if next_observations.shape != observations.shape:
        raise ValueError(
            f"next_observations has shape {next_observations.shape}, not {observations.shape}."
        )
    for start in range(0, len(ends) - 1, _ROWS_AT_ONCE):
        of_next_rows = np.asarray(observations[start + 1 : start + 1 + _ROWS_AT_ONCE])
        expected = np.asarray(next_observations[start : start + len(of_next_rows)])
        if of_next_rows.dtype.kind == expected.dtype.kind == "f":
            # They are compared in the narrower of their types, and at most in the stored float32.
            dtype = f"f{min(of_next_rows.itemsize, expected.itemsize, 4)}"
            of_next_rows = of_next_rows.astype(dtype, copy=False)
            expected = expected.astype(dtype, copy=False)
        unequal = np.flatnonzero(of_next_rows != expected)
        are_both_nan = np.isnan(of_next_rows.flat[unequal]) & np.isnan(expected.flat[unequal])
        elements_in_row = max(of_next_rows[0].size, 1)
        ends[start + unequal[~are_both_nan] // elements_in_row] = True


def _joined(seen: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Appends the last observation. Floats keep the precision of the others."""
    return np.concatenate([seen, last], dtype=seen.dtype if seen.dtype.kind == "f" else None)
