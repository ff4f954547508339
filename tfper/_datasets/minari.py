"""Reads the episodes of a Minari data set."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from tfper._buffer.replay import PrioritizedReplay
from tfper._datasets import episodes, loader
from tfper._datasets.episodes import Episode, Totals
from tfper._inputs.keywords import SourceOptions

_NAMES = "observations", "actions", "rewards", "terminations", "truncations"


def from_minari(
    source: Iterable[Any],
    max_length: int | None = None,
    *,
    replay: PrioritizedReplay | None = None,
    environment: int = 0,
    extras: Iterable[str] = (),
    **options: Unpack[SourceOptions],
) -> PrioritizedReplay:
    """Returns a buffer in which every step of a Minari data set can be drawn.

    It has the fields `observation`, `action`, `reward`, `terminated` and `truncated`, with float64
    stored as float32. Text in a dict, and other entries of `infos` than `extras`, are left out
    with one warning. A malformed episode raises, and the buffer keeps none from there on.

    Args:
      source: A `MinariDataset`, or any iterable of its episodes.
      max_length: The frames to keep in a new buffer, which are the newest. By default it is just
        large enough.
      replay: A buffer to load into, in place of a new one. It must have room for all frames.
      environment: The index of the one in `replay` that takes the episodes.
      extras: The entries of `infos` to keep as fields. One with a row for each step, and not for
        each observation, is None in a transition's `next_frame`.
      **options: Those of `PrioritizedReplay`, for a new buffer. `windows` defaults to
        "transitions".
    """
    left_out: set[str] = set()

    def read(episode: Any, number: int) -> Episode:
        if missing := [name for name in _NAMES if not hasattr(episode, name)]:
            raise ValueError(f"Episode {number} has no {missing[0]}. Pass Minari's episodes.")
        parts = [episodes.without_text(getattr(episode, name), name, left_out) for name in _NAMES]
        observations, actions, rewards, terminated, truncated = parts
        infos: Mapping[str, Any] = getattr(episode, "infos", None) or {}
        kept = {name: infos[name] for name in episodes.check_extras(extras, infos)}
        for name in kept:  # A vector environment, and `to_minari`, mark the rows that have a value.
            if not infos.get(f"_{name}", [True])[-1]:
                kept[name] = episodes.map_arrays(lambda x: x[: len(rewards)], kept[name])
        left_out.update(infos.keys() - {*kept, *[f"_{name}" for name in infos]})
        return Episode(
            observation=observations,
            action=actions,
            reward=episodes.column(rewards),
            terminated=episodes.flags(terminated),
            truncated=episodes.flags(truncated),
            extras=kept,
        )

    totals = None
    if count := getattr(source, "total_episodes", 0):  # A plain iterable does not know its size.
        totals = Totals(episodes=count, frames=getattr(source, "total_steps", 0) + count)
    all_episodes = map(read, source, itertools.count())
    buffer = loader.load(all_episodes, max_length, replay, environment, options, totals)
    episodes.warn_of(left_out)
    return buffer
