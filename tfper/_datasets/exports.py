"""Gives a buffer's usable steps in the layouts of D4RL and Minari."""

import types
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfper._buffer.methods import SamplerMethods, core_of
from tfper._datasets import episodes
from tfper._shard.transitions import Transitions
from tfper._sources.frames import STANDARD_FIELDS
from tfper._types import Nest
from tfper._xla import ops, sizes

_ROWS_AT_ONCE = 4096


class _Steps(NamedTuple):
    """Consecutive steps of one or more episodes. The frames are dicts."""

    frames: dict[str, Nest]
    next_frames: dict[str, Nest]
    rewards: np.ndarray
    terminals: np.ndarray
    timeouts: np.ndarray


def to_d4rl(replay: SamplerMethods) -> dict[str, Nest]:
    """Returns the usable steps of a buffer of transitions, as arrays that `from_d4rl` loads.

    They are `observations`, `actions`, `rewards`, `terminals`, `timeouts` and `next_observations`,
    and any fields of your own. One that comes with the observation also has a `next_<name>`. A
    break and an environment's newest step count as timeouts. If another thread adds, the steps are
    those that were usable at the start, and are still stored at their turn.
    """
    keys, is_last = _usable(replay)
    steps = _read(replay, keys, is_last)
    arrays = _own(steps.frames)
    for name, values in _own(steps.next_frames).items():
        if not _is_missing(values):
            arrays[f"next_{name}"] = values
    return arrays | {
        "observations": steps.frames["observation"],
        "next_observations": steps.next_frames["observation"],
        "actions": steps.frames["action"],
        "rewards": steps.rewards,
        "terminals": steps.terminals,
        "timeouts": steps.timeouts,
    }


def to_minari(replay: SamplerMethods) -> Iterator[types.SimpleNamespace]:
    """Yields the same steps as episodes, for `from_minari` or `minari.create_dataset_from_buffers`.

    Each is read when it is asked for. Fields of your own are in its `infos`, with a row for each
    observation. One that the last observation lacks has zeros there, and `_<name>` marks that.
    """
    keys, is_last = _usable(replay)
    was_float64 = core_of(replay).sink.was_float64

    def read_all() -> Iterator[types.SimpleNamespace]:
        for rows in episodes.slices(is_last):
            steps = _read(replay, keys[rows], is_last[rows])
            # Steps that have been overwritten meanwhile leave gaps, each of which ends an episode.
            for part in episodes.slices(steps.terminals | steps.timeouts):
                yield _episode(_rows_of(steps, part), was_float64)

    return read_all()


def _episode(steps: _Steps, was_float64: list[bool]) -> types.SimpleNamespace:
    """Returns the steps of one episode, with the attributes of Minari's `EpisodeBuffer`."""

    def with_last(values: np.ndarray, later: np.ndarray | None) -> np.ndarray:
        last = np.zeros_like(values[:1]) if later is None else later[-1:]
        return np.concatenate([values, last])

    by_observation = tf.nest.map_structure(with_last, steps.frames, steps.next_frames)

    # Minari's Arrow storage needs lists for scalar infos, and the types of the spaces.
    infos = tf.nest.map_structure(lambda x: x if x.shape[1:] else list(x), _own(by_observation))
    for name in list(infos):
        if _is_missing(steps.next_frames[name]):
            infos[f"_{name}"] = [True] * len(steps.rewards) + [False]
    is_wide = iter(was_float64)
    observations, actions = tf.nest.map_structure(
        lambda x: x.astype(np.float64) if next(is_wide, False) else x,
        [by_observation["observation"], steps.frames["action"]],
    )
    return types.SimpleNamespace(
        observations=observations,
        actions=actions,
        rewards=steps.rewards,
        terminations=steps.terminals,
        truncations=steps.timeouts,
        infos=infos,
        id=None,
        seed=None,
        options=None,
    )


def _rows_of(steps: _Steps, rows: slice | np.ndarray) -> _Steps:
    return ops.map_leaves(lambda values: values[rows], steps)


def _usable(buffer: SamplerMethods) -> tuple[np.ndarray, np.ndarray]:
    """Returns the keys of the usable steps, and which of those are the last of their episodes."""
    if not isinstance(buffer, SamplerMethods):
        raise TypeError(f"replay must be a tfper buffer or sampler, not {type(buffer).__name__}.")
    core = core_of(buffer)
    core.options.fields.select(["observation", "action", "reward"])  # It raises if one is missing.
    core.sink.flush()
    keys = buffer.keys(drawable=True).numpy()
    one_step = _transitions(buffer, keys, n_step=1, fields=[])
    two_steps = _transitions(buffer, keys, n_step=2, fields=[])
    if not np.isin(one_step.discounts, (0, 1)).all():
        raise ValueError(
            "replay has a discount other than 0 and 1, which neither D4RL's format nor Minari's "
            "can hold. Read its steps with read_transitions, and save those arrays yourself."
        )
    environments = keys % core.options.batch_size
    is_newest = np.diff(environments, append=-1) != 0
    return keys, is_newest | (two_steps.steps < 2) | (one_step.discounts == 0)


def _read(buffer: SamplerMethods, keys: np.ndarray, is_last: np.ndarray) -> _Steps:
    """Returns those steps of `keys` that are still stored. An episode ends before each lost one."""
    batch = _transitions(buffer, keys, n_step=1, fields=None)
    is_stored = batch.steps > 0
    is_next_stored = np.append(is_stored, False)[1:]
    is_terminal = batch.discounts == 0
    steps = _Steps(
        frames=_as_dict(batch.frame),
        next_frames=_as_dict(batch.next_frame),
        rewards=batch.returns,
        terminals=is_terminal,
        timeouts=(is_last | ~is_next_stored) & ~is_terminal,
    )
    return steps if is_stored.all() else _rows_of(steps, is_stored)


def _as_dict(frames: Nest) -> dict[str, Nest]:
    """The other fields of a `Trajectory` are not the user's, and are left out."""
    if hasattr(frames, "_asdict"):
        return {"observation": frames.observation, "action": frames.action}
    return frames


def _transitions(
    buffer: SamplerMethods, keys: np.ndarray, n_step: int, fields: list[str] | None
) -> Transitions:
    """Like `read_transitions`, in NumPy. It pads the keys, so that few programs are compiled."""

    def read(some: np.ndarray) -> Transitions:
        padded = np.pad(some, (0, sizes.round_up_to_power(max(len(some), 16), 4) - len(some)))
        batch, _ = buffer.read_transitions(padded, n_step, gamma=1, fields=fields)
        return ops.map_leaves(lambda x: x.numpy()[: len(some)], batch)

    parts = map(read, np.split(keys, range(_ROWS_AT_ONCE, len(keys), _ROWS_AT_ONCE)))
    return tf.nest.map_structure(lambda *x: x[0] if x[0] is None else np.concatenate(x), *parts)


def _own(frames: dict[str, Nest]) -> dict[str, Nest]:
    return {name: values for name, values in frames.items() if name not in STANDARD_FIELDS}


def _is_missing(field: Nest) -> bool:
    return tf.nest.flatten(field)[0] is None
