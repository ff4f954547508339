"""Reads arrays that hold all episodes end to end, as D4RL and its successors save them."""

import contextlib
import functools
import itertools
import warnings
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tfper._buffer.replay import PrioritizedReplay
from tfper._datasets import episodes, loader, rlds
from tfper._datasets.episodes import Episode, map_arrays
from tfper._inputs import checks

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
    **options: Any,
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
      last_step: As for `from_rlds`, which reads arrays whose flags are `is_last` and its kin.
    """
    if missing := [name for name in _REQUIRED if name not in source]:
        raise ValueError(
            f"source has no {missing[0]}, only {', '.join(sorted(source)[:8])}. It needs "
            f"{', '.join(_REQUIRED)}, each with all episodes end to end. Rename or join the arrays."
        )
    checks.choice("last_step", last_step, (None, "observation", "transition"))
    if "valids" in source:
        raise ValueError("source has valids, as in OGBench. Load it with compact_dataset=False.")
    count, others = len(np.atleast_1d(source["rewards"])), dict(_other_arrays(source))
    extras, left_out = episodes.check_extras(extras, {*others, *source}), set[str]()
    if (stops := np.asarray(others.get("episode_ends", []))).size and stops.max() == count > 1:
        others["episode_ends"] = np.isin(np.arange(count) + 1, stops)  # As in Diffusion Policy.
    flags, later = _flags(others, extras), set[str]()
    if "next_observations" in source:
        later = {f"next_{name}" for name in ("observations", *extras)} & {*source}
    names = {*_REQUIRED, *extras, *flags, *later}
    arrays = {n: _checked(n, ChainMap(others, source)[n], count, left_out) for n in sorted(names)}  # type: ignore[arg-type]
    unread = {name for name, values in others.items() if values.shape[:1] == (count,)}
    left_out |= {name for name in unread - names if name.split("/")[0] not in names}

    terminated, ends = _ends(flags, extras, count)
    observations, following = arrays["observations"], arrays.get("next_observations")
    if following is not None:
        map_arrays(functools.partial(_mark_jumps, ends), observations, following)
    elif count and not ends.any() and episode_length is None:
        raise ValueError(
            "source marks no end of an episode and has no next_observations. Pass episode_length, "
            f"which is {count} if it is one episode. Its unread arrays are {sorted(left_out)}."
        )
    episodes.warn_of(left_out)
    if episode_length is not None:
        length = checks.positive_int("episode_length", episode_length)
        for start, stop in itertools.pairwise([0, *np.flatnonzero(ends) + 1, count]):
            ends[start + length - 1 : stop : length] = True
    stops = np.flatnonzero(ends | (np.arange(count) == count - 1)) + 1
    kept = {name: arrays[name] for name in (*_REQUIRED, *extras)}

    def read(start: int, stop: int) -> Episode:
        rows = slice(start, stop)
        own = map_arrays(lambda x: np.asarray(x[rows]), kept)
        for name in own.keys() & {name.removeprefix("next_") for name in later}:
            last = map_arrays(lambda x: x[stop - 1 : stop], arrays[f"next_{name}"])
            own[name] = map_arrays(_joined, own[name], last)
        seen, actions, rewards = (own.pop(name) for name in _REQUIRED)
        if following is None and "is_last" in flags and flags.keys() <= _RLDS:
            steps = {name: np.asarray(values[rows]) for name, values in flags.items()}
            steps |= {"observation": seen, "action": actions, "reward": rewards, **own}
            return rlds.episode_of(steps, f"In the episode from row {start}, ", extras, last_step)
        step = actions, episodes.column(rewards), terminated[rows], ends[rows] & ~terminated[rows]
        return Episode(seen, *step, own, following is not None)

    read_all = itertools.starmap(read, itertools.pairwise([0, *stops.tolist()]))
    size = len(stops), count + len(stops) * (following is not None)
    return loader.load(read_all, max_length, replay, environment, options, size)


def _other_arrays(group: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the path and values of each array but the observations, actions and rewards."""
    for name in group.keys() - {*_REQUIRED, "next_observations"}:
        with contextlib.suppress(ValueError):  # An .npz file does not unpickle its objects.
            if isinstance(values := group[name], Mapping):
                yield from _other_arrays(values, f"{prefix}{name}/")
            else:
                yield f"{prefix}{name}", values if hasattr(values, "shape") else np.asarray(values)


def _flags(others: dict[str, Any], extras: list[str]) -> dict[str, Any]:
    """Returns the arrays that tell of episodes. What `extras` names is data, but for a discount."""
    flags = {n: x for n, x in others.items() if n in _TERMINALS + _TIMEOUTS + _ENDS + _STARTS}
    flags |= {n: x for n, x in others.items() if n in _MASKS and x.shape[1:] in ((), (1,))}
    data = {*extras} & flags.keys() - {"discount", "discounts"}
    has_terminals = not (flags.keys() - data).isdisjoint(_TERMINALS)
    if unclear := sorted(data - {"mask", "masks"} if has_terminals else data):
        raise ValueError(
            f"extras has {unclear[0]!r}, which is also a usual name of a flag. Rename the array to "
            "keep it as data. If it is that flag too, keep it under both names."
        )
    return {name: values for name, values in flags.items() if values.shape and name not in data}


def _checked(name: str, nest: Any, count: int, left_out: set[str]) -> Any:
    """Returns a nest of arrays without its text. Those in a file stay there."""

    def check(values: Any) -> Any:
        values = values if hasattr(values, "shape") else np.asarray(values)
        if values.shape[:1] != (count,):
            raise ValueError(f"{name} has shape {values.shape}, but {count} steps need a row each.")
        return values

    return map_arrays(check, episodes.without_text(nest, name, left_out))


def _ends(flags: dict[str, Any], extras: list[str], count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns which rows are terminals, and which are the last of their episodes."""

    def any_of(names: tuple[str, ...]) -> np.ndarray:
        found = np.zeros(count, bool)
        for name in flags.keys() & names:
            if (values := episodes.column(flags[name])).ndim != 1:
                raise ValueError(f"{name} must have one number for each step, not {values.shape}.")
            found |= episodes.terminals_of(name, values, extras) if name in _MASKS else values != 0
        return found

    ends = any_of(_TERMINALS + _TIMEOUTS + _ENDS)
    ends[:-1] |= any_of(_STARTS)[1:]
    if flags.keys() & _MASKS:  # They come first: OGBench's `terminals` are only ends.
        return any_of(_MASKS), ends if ends.any() else any_of(_MASKS)
    if flags.keys() & _TERMINALS:
        return any_of(_TERMINALS), ends
    names = sorted((flags.keys() & _ENDS) - {"is_last"})
    if names and not flags.keys() & _TIMEOUTS:
        warnings.warn(
            f"source has only {names[0]}, so each end counts as a terminal, even at a time limit. "
            "Add an array timeouts if it has those, or name the array terminals if it has none.",
            stacklevel=3,
        )
    return any_of(_ENDS) & ~any_of(_TIMEOUTS), ends


def _mark_jumps(ends: np.ndarray, seen: Any, following: Any) -> None:
    """Sets `ends` where the next observation, as it would be stored, is not the next row's."""
    if following.shape != seen.shape:
        raise ValueError(f"next_observations has shape {following.shape}, not {seen.shape}.")
    for start in range(0, len(ends) - 1, _ROWS_AT_ONCE):
        later = np.asarray(seen[start + 1 : start + 1 + _ROWS_AT_ONCE])
        told = np.asarray(following[start : start + len(later)])
        if later.dtype.kind == told.dtype.kind == "f":
            stored = f"f{min(later.itemsize, told.itemsize, 4)}"
            later, told = later.astype(stored, copy=False), told.astype(stored, copy=False)
        unequal = np.flatnonzero(later != told)
        unequal = unequal[~(np.isnan(later.flat[unequal]) & np.isnan(told.flat[unequal]))]
        ends[start + unequal // max(later[0].size, 1)] = True


def _joined(seen: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Appends the last observation. Floats keep the precision of the others."""
    return np.concatenate([seen, last], dtype=seen.dtype if seen.dtype.kind == "f" else None)
