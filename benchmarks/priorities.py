"""Do priorities help? Trains on five tasks with several kinds of draws, and records the curves.

python -m benchmarks.priorities [--tasks NAME ...] [--draws NAME ...] [--seeds 0 1 2 3 4]

Each run has one thread, and as many run at once as there are cores. The curves replace those in
`--file`. `python -m benchmarks.charts` then draws the chart, and prints the areas.
"""

import argparse
import csv
import itertools
import multiprocessing
import os
import pathlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")

import gymnasium as gym
import numpy as np
import tensorflow as tf
import tf_keras
from tf_agents.policies.greedy_policy import GreedyPolicy
from tf_agents.utils import common

import tfper
from benchmarks.curves import RESULTS, Point
from benchmarks.priority_tasks import TASKS, Task

EVALUATIONS = 20
MIN_FRAMES = 1_000
ANNEALED = object()
"""Stands for a `beta` that rises from 0.4 to 1 during the run."""

DRAWS: dict[str, dict[str, Any]] = {
    "uniform": {"alpha": 0},
    "default": {},
    "annealed": {"beta": ANNEALED},
}


class Run(NamedTuple):
    task: str
    draws: str
    seed: int


def train(run: Run) -> list[Point]:
    """The clock leaves out the evaluations, and the call that compiles the step."""
    task = TASKS[run.task]
    tf_keras.utils.set_random_seed(run.seed)
    updates = common.create_variable("updates")
    options = dict(DRAWS[run.draws])
    if options.get("beta") is ANNEALED:
        beta = tf_keras.optimizers.schedules.PolynomialDecay(0.4, task.steps, 1.0)
        options["beta"] = lambda: beta(updates)

    games = [lambda: task.training_wrapper(task.make_env())] * task.environments
    length = task.steps + MIN_FRAMES + 2
    envs = tfper.record(gym.vector.SyncVectorEnv(games), length, chunk=16, **options)
    agent = task.make_agent(envs, updates)
    agent.initialize()
    step = tfper.make_train_step(
        agent, envs.replay, task.batch_size, n_step=task.n_step, min_frames=MIN_FRAMES
    )
    act = tfper.make_act(agent.collect_policy, train=step)
    greedy = tfper.make_act(GreedyPolicy(agent.policy))

    observation, _ = envs.reset(seed=run.seed * task.environments)
    while updates.numpy() == 0:
        observation, *_ = envs.step(act(observation))

    points = [Point(*run, step=0, seconds=0.0, mean_return=evaluate(greedy, task))]
    steps_between = task.steps // EVALUATIONS
    seconds = 0.0
    for done in range(steps_between, task.steps + 1, steps_between):
        start = time.perf_counter()
        for _turn in range(steps_between):
            observation, *_ = envs.step(act(observation))
        seconds += time.perf_counter() - start
        points.append(Point(*run, done, round(seconds, 2), evaluate(greedy, task)))
    return points


def evaluate(act: Callable[[np.ndarray], np.ndarray], task: Task) -> float:
    """Returns the mean return of episodes whose seeds no training has used."""
    envs = gym.vector.SyncVectorEnv([task.make_env] * task.test_episodes)
    observation, _ = envs.reset(seed=10_000)
    is_running = np.ones(task.test_episodes, bool)
    total = 0.0
    while is_running.any():
        observation, rewards, terminated, truncated, _ = envs.step(act(observation))
        total += float(rewards @ is_running)
        is_running &= ~(terminated | truncated)
    return round(total / task.test_episodes, 3)


def use_one_thread() -> None:
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--draws", nargs="+", choices=DRAWS, default=DRAWS)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--file", type=pathlib.Path, default=RESULTS / "priorities.csv")
    flags = parser.parse_args()

    wanted = itertools.product(flags.tasks, flags.seeds, flags.draws)
    runs = [Run(task, draws, seed) for task, seed, draws in wanted]
    cores = len(os.sched_getaffinity(0))
    pool = multiprocessing.get_context("spawn").Pool(cores, use_one_thread, maxtasksperchild=10)
    with pool, flags.file.open("w", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(Point._fields)
        for points in pool.imap(train, runs):
            writer.writerows(points)
            print(points[-1], flush=True)


if __name__ == "__main__":
    main()
