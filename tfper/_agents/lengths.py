"""Decides how many frames a row of an agent's batch spans. It raises where that cannot work."""

import dataclasses

from tf_agents.agents.tf_agent import TFAgent

from tfper._agents import experiences, private
from tfper._inputs import Options, checks


@dataclasses.dataclass(frozen=True)
class Lengths:
    """The arguments of `make_train_step` that count steps, as the user has given them."""

    num_steps: int | None = None
    n_step: int | None = None
    burn_in: int = 0


@dataclasses.dataclass(frozen=True)
class Span:
    """What those arguments mean for one agent and one buffer."""

    num_steps: int | None
    """The frames in a row. It is None if each frame is a whole `Transition`, and so a row."""
    exceeds_agents_window: bool
    """Whether `n_step` spans more frames than the agent takes, so that it must get transitions."""
    burn_in: int


def resolve(lengths: Lengths, agent: TFAgent, options: Options) -> Span:
    if options.windows == "transitions":
        _require_n_step_agent(agent)
    needed = agent.train_sequence_length
    if lengths.n_step is not None:
        needed = _length_for(checks.positive_int("n_step", lengths.n_step), agent, options)
    num_steps = _window_length(lengths.num_steps, needed, agent, options)
    return Span(
        num_steps=num_steps,
        exceeds_agents_window=needed != agent.train_sequence_length,
        burn_in=_check_burn_in(lengths.burn_in, num_steps, agent, options),
    )


def _require_n_step_agent(agent: TFAgent) -> None:
    name = type(agent).__name__
    if agent.train_sequence_length is None:
        raise ValueError(
            f"This {name} trains on sequences, as a recurrent agent does, and not on transitions. "
            'Build the buffer with windows="padded" for a recurrent DQN, and with '
            'windows="in_episode" for other agents.'
        )
    if private.gamma(agent) is None:
        raise ValueError(f'{name} has no gamma for returns. Give the buffer windows="n_step".')


def _length_for(n_step: int, agent: TFAgent, options: Options) -> int | None:
    """Returns the frames that `n_step` needs. It overrules the default `n_step_update` of 1."""
    name = type(agent).__name__
    is_recurrent = agent.train_sequence_length is None
    n_step_update = 1 if is_recurrent else agent.train_sequence_length - 1
    if n_step == n_step_update:
        return agent.train_sequence_length
    if is_recurrent:
        raise ValueError(
            f"n_step is {n_step}, but this {name} trains on sequences, as a recurrent agent "
            "does. Leave n_step out, and choose the window's length with num_steps."
        )
    if n_step_update != 1:
        raise ValueError(
            f"n_step is {n_step}, but the agent's n_step_update is {n_step_update}. Leave one out."
        )
    if private.gamma(agent) is None:
        raise ValueError(f"n_step is {n_step}, but {name} has no gamma for returns. Leave it out.")
    if options.windows in ("any", "padded"):
        raise ValueError(
            f"n_step is {n_step}, but under windows={options.windows!r} a return could run past "
            "the end of its episode. Store the agent's Trajectories, or use tfper.record, with "
            'windows="transitions".'
        )
    return n_step + 1


def _window_length(
    num_steps: int | None, needed: int | None, agent: TFAgent, options: Options
) -> int | None:
    """`needed` is None if the agent takes windows of any length."""
    stores_transitions = needed is not None and experiences.is_transition(options.fields.spec())
    if stores_transitions:
        num_steps = None if num_steps == needed else num_steps
        needed = 1
    fixed = options.num_steps
    num_steps = next((n for n in (num_steps, needed, fixed) if n is not None), None)
    if num_steps is None:
        raise ValueError(f"{type(agent).__name__} takes sequences of any length: pass num_steps.")
    num_steps = checks.positive_int("num_steps", num_steps)
    if needed not in (None, num_steps):
        raise ValueError(f"num_steps is {num_steps}, but the agent needs {needed}. Leave it out.")
    if fixed not in (None, num_steps):
        raise ValueError(
            f"The agent trains on windows of {num_steps}, but the buffer was built with "
            f"num_steps={fixed}. Build it with num_steps={num_steps}."
        )
    if num_steps > options.max_length and options.windows != "transitions":
        raise ValueError(
            f"The agent trains on windows of {num_steps}, but the buffer's max_length is "
            f"{options.max_length}. Raise max_length."
        )
    return None if stores_transitions else num_steps


def _check_burn_in(burn_in: int, num_steps: int | None, agent: TFAgent, options: Options) -> int:
    burn_in = checks.int_from(0, "burn_in", burn_in)
    if not burn_in:
        return 0
    if agent.train_sequence_length is not None or num_steps is None:
        raise ValueError(
            f"burn_in is {burn_in}, but this {type(agent).__name__} is not recurrent, so it has no "
            "state to warm up. Leave burn_in out."
        )
    if options.windows != "padded":
        raise ValueError(
            f"burn_in is {burn_in}, but the buffer has windows={options.windows!r}. Build it with "
            'windows="padded".'
        )
    learnt_steps = num_steps - 1 - burn_in  # The last frame only gives the next observation.
    if learnt_steps < 1:
        raise ValueError(
            f"burn_in is {burn_in}, which leaves no step to learn from in a window of {num_steps} "
            f"frames. Raise num_steps to at least {burn_in + 2}."
        )
    if options.period > learnt_steps:
        raise ValueError(
            f"With burn_in={burn_in}, the agent learns from {learnt_steps} steps of a window, but "
            f"the buffer's period is {options.period}, so it would never learn from some steps. "
            f"Lower the period to {learnt_steps}, or raise num_steps."
        )
    return burn_in
