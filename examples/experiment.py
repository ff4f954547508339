"""What the long examples share: progress, evaluation, TensorBoard, checkpoints and the export.

A run keeps these in its folder under `--root_dir`. Start it again with the same flags to resume.

    flags.txt      The flags that differ from their defaults
    tensorboard/   The loss, the buffer's stats and the returns
    checkpoints/   The agent, the buffer and the curve, as of the latest evaluation
    curve.csv      A row for each evaluation
    policy/        The evaluated policy as a SavedModel, once training has ended
"""

import csv
import pathlib
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import tensorflow as tf
import tqdm
from absl import app, flags
from tf_agents.agents import TFAgent
from tf_agents.policies import PolicySaver, TFPolicy
from tf_agents.utils import common

import tfper

ROOT_DIR = flags.DEFINE_string("root_dir", "runs", "Each run gets a folder here.")
STEPS = flags.DEFINE_integer("steps", 100_000, "Steps of the environment.", lower_bound=1)
ROUND = flags.DEFINE_integer("round", 10_000, "Steps between evaluations and saves.", lower_bound=1)
EPISODES = flags.DEFINE_integer("episodes", 10, "Episodes of an evaluation.", lower_bound=1)
FINAL_EPISODES = flags.DEFINE_integer(
    "final_episodes", 100, "Episodes of the last evaluation.", lower_bound=1
)
SEED = flags.DEFINE_integer("seed", 0, "Seeds the networks, the environments and the buffer.")

STEPS_BETWEEN_SUMMARIES = 1_000


class Score(NamedTuple):
    """A row of the curve. After a resume, the seconds go on from those of the checkpoint."""

    step: int = 0
    training_seconds: float = 0.0
    total_seconds: float = 0.0
    episodes: int = 0
    mean_return: float = 0.0


class Run:
    """One training run. If its folder has a checkpoint, the agent and the buffer are restored."""

    def __init__(
        self, name: str, agent: TFAgent, envs: Any, policy: TFPolicy, test_env: gym.vector.VectorEnv
    ) -> None:
        """`envs` comes from `tfper.record`. `policy` is evaluated on the single `test_env`."""
        self._folder = pathlib.Path(ROOT_DIR.value, f"{name}-seed{SEED.value}")
        self._require_same_flags()
        self._updates = agent.train_step_counter
        self._envs = envs
        self._policy = policy
        self._test_env = test_env
        self._test_act = tfper.make_act(policy)
        self._writer = tf.summary.create_file_writer(str(self._folder / "tensorboard"))

        width = len(Score._fields)
        self._curve = tf.Variable(np.zeros([0, width]), trainable=False, shape=[None, width])
        self._checkpointer = common.Checkpointer(
            str(self._folder / "checkpoints"),
            max_to_keep=1,
            agent=agent,
            replay=envs.replay,
            curve=self._curve,
        )
        print(f"{self._folder}: {len(envs.replay)} frames and {int(self._updates)} updates so far")

    @property
    def latest(self) -> Score:
        return (self._scores() or [Score()])[-1]

    @property
    def seed(self) -> int:
        """Seeds the environments, so that a resumed run does not play its first episodes again."""
        return SEED.value + self.latest.step

    def steps(self, act: Any) -> Iterator[int]:
        """Yields the steps that are left, counted from 1. `act` is the function that trains."""
        with tqdm.tqdm(total=STEPS.value, initial=self.latest.step, unit="step") as bar:
            for done in range(self.latest.step, STEPS.value, ROUND.value):
                last = min(done + ROUND.value, STEPS.value)
                start = time.perf_counter()
                for step in range(done + 1, last + 1):
                    yield step
                    bar.update()
                    if step % STEPS_BETWEEN_SUMMARIES == 0 or step == last:
                        self._summarize(step, act)
                self._end_round(last, start)
                bar.set_postfix(mean_return=f"{self.latest.mean_return:.1f}")

        self._write_curve()
        PolicySaver(self._policy, train_step=self._updates).save(str(self._folder / "policy"))
        print(f"Mean return over {self.latest.episodes} episodes: {self.latest.mean_return:.1f}")

    def _require_same_flags(self) -> None:
        """A run with other flags must not go on from this folder's checkpoint."""
        by_module = flags.FLAGS.flags_by_module_dict()
        own = [
            x for module in by_module if not module.startswith("absl") for x in by_module[module]
        ]
        changed = [x for x in own if x.value != x.default and x.name != ROOT_DIR.name]
        given = " ".join(sorted(x.serialize() for x in changed))
        path = self._folder / "flags.txt"
        if not tf.train.latest_checkpoint(self._folder / "checkpoints"):
            self._folder.mkdir(parents=True, exist_ok=True)
            path.write_text(given)
        elif path.read_text() != given:
            raise app.UsageError(
                f"{self._folder} holds a run with the flags {path.read_text()!r}. Pass those to "
                "resume it, or another --root_dir to start anew."
            )

    def _summarize(self, step: int, act: Any) -> None:
        with self._writer.as_default(step):
            self._envs.replay.stats().write_summaries()
            if act.loss_info is not None:
                tf.summary.scalar("loss", act.loss_info.loss)

    def _end_round(self, step: int, start: float) -> None:
        training_seconds = time.perf_counter() - start
        episodes = FINAL_EPISODES.value if step == STEPS.value else EPISODES.value
        mean_return = evaluate(self._test_act, self._test_env, episodes, SEED.value + step)
        with self._writer.as_default(step):
            tf.summary.scalar("mean_return", mean_return)

        score = Score(
            step=step,
            training_seconds=self.latest.training_seconds + training_seconds,
            total_seconds=self.latest.total_seconds + time.perf_counter() - start,
            episodes=episodes,
            mean_return=mean_return,
        )
        self._curve.assign(np.array([*self._scores(), score]))
        self._envs.flush()
        self._checkpointer.save(step)
        self._write_curve()

    def _scores(self) -> list[Score]:
        return [
            Score(int(step), training_seconds, total_seconds, int(episodes), mean_return)
            for step, training_seconds, total_seconds, episodes, mean_return in self._curve.numpy()
        ]

    def _write_curve(self) -> None:
        with open(self._folder / "curve.csv", "w", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(Score._fields)
            writer.writerows([round(value, 1) for value in score] for score in self._scores())


def evaluate(
    act: Callable[[np.ndarray], np.ndarray], env: gym.vector.VectorEnv, episodes: int, seed: int
) -> float:
    """Returns the mean return. `env` holds one environment, which resets itself."""
    observation, _ = env.reset(seed=seed)
    total, ended = 0.0, 0
    while ended < episodes:
        observation, reward, terminated, truncated, _ = env.step(act(observation))
        total += reward.item()
        ended += (terminated | truncated).item()
    return total / episodes
