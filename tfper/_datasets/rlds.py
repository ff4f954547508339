"""Reads the episodes of an RLDS data set."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Unpack

import numpy as np
import tensorflow as tf

from tfper._buffer.replay import PrioritizedReplay
from tfper._datasets import episodes, loader
from tfper._datasets.episodes import Episode
from tfper._inputs import checks
from tfper._inputs.keywords import SourceOptions
from tfper._types import Nest

_REQUIRED = "observation", "action", "reward", "is_last"
_OPTIONAL = "is_first", "is_terminal", "discount"
_STEPS_AT_ONCE = 4096


def from_rlds(
    source: tf.data.Dataset,
    max_length: int | None = None,
    *,
    replay: PrioritizedReplay | None = None,
    environment: int = 0,
    extras: Iterable[str] = (),
    last_step: str | None = None,
    **options: Unpack[SourceOptions],
) -> PrioritizedReplay:
    """Like `from_minari`, for a `tf.data.Dataset` of RLDS episodes, each with a dataset of "steps".

    A `discount` of 0 makes a step a terminal. Any other but 1 raises, unless `extras` names it.

    Args:
      extras: More fields of the steps to keep. The others are left out with one warning.
      last_step: What the step with `is_last` is. As an "observation", which the RLDS format makes
        it, its reward means nothing, and `is_terminal` makes the step before a terminal. As a
        "transition", which it is in many robot data sets, `is_terminal` applies to the step
        itself. None means "observation", but a last reward that is finite and not zero raises.
    """
    checks.choice("last_step", last_step, (None, "observation", "transition"))
    spec = getattr(source, "element_spec", None)
    if not (isinstance(spec, Mapping) and isinstance(spec.get("steps"), tf.data.DatasetSpec)):
        raise TypeError('source must be a tf.data.Dataset of episodes, each with "steps".')
    step_spec = spec["steps"].element_spec
    if missing := [name for name in _REQUIRED if name not in step_spec]:
        raise ValueError(
            f"The steps of source have no {missing[0]}. Map each step to a dict that has "
            f"{', '.join(_REQUIRED)}."
        )
    extras = episodes.check_extras(extras, step_spec)
    kept = step_spec.keys() & {*_REQUIRED, *_OPTIONAL, *extras}
    left_out = step_spec.keys() - kept

    @tf.autograph.experimental.do_not_convert
    def select(step: dict[str, Nest]) -> dict[str, Nest]:
        return {name: episodes.without_text(step[name], name, left_out) for name in kept}

    select(step_spec)
    episodes.warn_of(left_out)

    def read() -> Iterator[Episode]:
        batched = source.map(lambda episode: episode["steps"].map(select).batch(_STEPS_AT_ONCE))
        for number, steps in enumerate(batched):
            try:
                blocks = list(steps.as_numpy_iterator())
            except tf.errors.InvalidArgumentError as error:
                raise ValueError(f"Episode {number} cannot be read: {error.message}") from None
            if not blocks:
                raise ValueError(f"Episode {number} has no steps. Filter it out.")
            joined = tf.nest.map_structure(lambda *x: np.concatenate(x), *blocks)
            yield episode_of(joined, f"In episode {number}, ", list(extras), last_step)

    return loader.load(read(), max_length, replay, environment, options)


def episode_of(
    steps: dict[str, Nest], where: str, extras: list[str], last_step: str | None
) -> Episode:
    """Returns the episode that has these steps. An error message begins with `where`."""
    rewards = episodes.column(steps["reward"])
    is_last = episodes.flags(steps["is_last"])
    is_first = episodes.flags(steps.get("is_first", np.zeros_like(is_last)))
    is_terminal = episodes.flags(steps.get("is_terminal", np.zeros_like(is_last)))
    if is_last[:-1].any() or is_first[1:].any():
        raise ValueError(f"{where}is_first or is_last is set in mid-episode. Split it there.")
    # An episode whose recording was cut off has no such last step, and lacks its last observation.
    is_whole = last_step != "transition" and bool(is_last[-1] or is_terminal[-1])
    if is_whole and last_step is None and np.any(np.isfinite(rewards[-1]) & (rewards[-1] != 0)):
        raise ValueError(
            f"{where}the last step has the reward {rewards[-1]}, which RLDS says to ignore. Pass "
            'last_step="transition" to keep it, or last_step="observation" to drop it.'
        )
    count = len(is_last) - 1 if is_whole else len(is_last)
    own = tf.nest.map_structure(lambda x: x[:count], steps)
    before_terminal = np.append(is_terminal[1:], False)[:count]
    terminated = is_terminal if last_step == "transition" else before_terminal
    if "discount" in steps:
        terminated = terminated | episodes.terminals_of("discount", own["discount"], extras, where)
    truncated = (np.arange(count) == count - 1) & is_last[-1] & ~terminated
    return Episode(
        observation=steps["observation"],
        action=own["action"],
        reward=rewards[:count],
        terminated=terminated,
        truncated=truncated,
        extras={name: own[name] for name in extras},
        has_last_observation=is_whole,
    )
