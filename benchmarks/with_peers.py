"""The contenders that need no TensorFlow: flashbax and cpprb."""

import functools
import itertools
from typing import Any

import cpprb
import jax
import numpy as np

from benchmarks import jax_dqn, jax_networks, jax_peers, protocol
from benchmarks.protocol import Timer
from benchmarks.workload import ALPHA, BETA, ENVIRONMENTS, GAMMA, Case


@functools.cache
def full_cpprb(frames: str, log_capacity: int) -> Any:
    """A transition stands for a window: `next_of` gives the second observation at no memory."""
    case = Case("fill", frames, log_capacity)
    step = case.step()
    fields = {name: {"shape": x.shape[1:] or 1, "dtype": x.dtype} for name, x in step.items()}
    buffer = cpprb.PrioritizedReplayBuffer(
        case.capacity, fields, alpha=ALPHA, next_of="observation"
    )
    block = {name: np.repeat(x, 128, 0) for name, x in step.items()}
    for _ in range(case.capacity // (128 * ENVIRONMENTS)):
        buffer.add(**block, next_observation=block["observation"])
    return buffer


def with_cpprb(case: Case, parts: str) -> Timer:
    buffer, steps = full_cpprb(case.frames, case.log_capacity), case.steps()
    first, spread = buffer.sample(case.batch, BETA), np.arange(case.batch, dtype=np.float32) % 8
    # An update alone moves its indices on each turn, as the others' do. The moves are not timed.
    moves = 2**21 // case.batch if parts == "update" else 0
    moved = itertools.cycle([(first["indexes"] + 7919 * i) % case.capacity for i in range(moves)])
    errors = first["reward"][:, 0] + spread

    def turn() -> None:
        if "add" in parts:
            step = next(steps)
            buffer.add(**step, next_observation=step["observation"])
        if "sample" in parts:
            batch = buffer.sample(case.batch, BETA)
            if "update" in parts:
                buffer.update_priorities(batch["indexes"], batch["reward"][:, 0] + spread)
        elif "update" in parts:
            buffer.update_priorities(next(moved), errors)

    return protocol.repeat(turn)


def plain_cpprb(case: Case) -> Any:
    """It holds exactly the fields that tfper is given."""
    fields = {n: {"shape": x.shape[1:] or 1, "dtype": x.dtype} for n, x in case.step().items()}
    return cpprb.PrioritizedReplayBuffer(case.capacity, fields, alpha=ALPHA)


def cpprb_transitions(case: Case) -> Timer:
    """It holds whole stacks, and `Nstep` makes the returns as it adds.

    `Nstep` takes a call's rows for consecutive steps, so they stand for one environment's.
    """
    made = [case.recorded_step(np, np.ndarray.__getitem__, time) for time in range(8)]
    step, steps = made[0], itertools.cycle(made)
    fields = {name: {"shape": x.shape[1:] or 1, "dtype": x.dtype} for name, x in step.items()}
    fields |= {"next_observation": fields["observation"], "done": {}}
    n_step = {"size": case.n_step, "gamma": GAMMA, "rew": "reward", "next": "next_observation"}
    buffer = cpprb.PrioritizedReplayBuffer(case.capacity, fields, alpha=ALPHA, Nstep=n_step)
    done, spread = np.zeros(case.environments), np.arange(case.batch, dtype=np.float32) % 8

    def add() -> None:
        step = next(steps)
        step = step | {"reward": step["reward"].copy()}  # `Nstep` sums into what it is given.
        buffer.add(**step, next_observation=step["observation"], done=done)

    def turn() -> None:
        add()
        batch = buffer.sample(case.batch, BETA)
        buffer.update_priorities(batch["indexes"], batch["reward"][:, 0] + spread)

    for _ in range(case.capacity // case.environments + case.n_step):
        add()
    stored = buffer.get_all_transitions()
    assert np.isfinite(stored["reward"]).all()  # Else it would draw one row over and over.
    protocol.BYTES_HELD["cpprb:memory"] = sum(field.nbytes for field in stored.values())
    return protocol.repeat(turn)


def build(case: Case) -> Timer:
    library, work = case.work.split(":")
    parts = "add sample update" if work == "cycle" else work
    if work == "transitions" and library == "cpprb":
        return cpprb_transitions(case)
    if work == "transitions":
        return jax_peers.flashbax_transitions(case, jax.default_backend())
    if work in jax_dqn.WORK:
        return jax_dqn.WORK[work](case)
    if work in jax_networks.WORK:
        return jax_networks.WORK[work](case)
    if work == "bulk":
        buffer, data = plain_cpprb(case), case.data_set()
        return protocol.repeat(lambda: buffer.add(**data))
    if library == "cpprb":
        return with_cpprb(case, parts)
    return jax_peers.flashbax_cycle(case.frame(), case.capacity, case.batch, "cpu", parts)


if __name__ == "__main__":
    protocol.serve(build)
