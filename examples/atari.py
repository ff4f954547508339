"""The Atari 100k benchmark: one game of ale-py, without sticky actions, for 100,000 steps."""

from typing import Any

import experiment
from absl import flags
from ale_py.vector_env import AtariVectorEnv
from tf_agents.agents import TFAgent
from tf_agents.policies import EpsilonGreedyPolicy

import tfper

GAME = flags.DEFINE_string("game", "road_runner", "The name of a ROM that ale-py ships.")
WARM_UP = flags.DEFINE_integer("warm_up", 1_600, "Steps before training starts.", lower_bound=1)

TEST_EPSILON = 0.001


def record(**options: Any) -> Any:
    """Returns the game to train on, in which rewards are clipped and a lost life is a terminal."""
    game = AtariVectorEnv(GAME.value, 1, life_loss_info=True, noop_max=0, use_fire_reset=False)
    return tfper.record(
        game,
        max_length=experiment.STEPS.value + 100,  # Each start and resume brings one more frame.
        chunk=16,
        # ale-py stacks on the first axis, and puts zeros before a game's first image.
        frame_stack=tfper.FrameStack(4, axis=0, padding="zero"),
        **options,
    )


def make_run(name: str, agent: TFAgent, envs: Any) -> experiment.Run:
    """Scores whole games with unclipped rewards. Each starts with up to 30 no-ops."""
    game = AtariVectorEnv(GAME.value, 1, reward_clipping=False, noop_max=30, use_fire_reset=False)
    policy = EpsilonGreedyPolicy(agent.policy, TEST_EPSILON)
    return experiment.Run(f"{name}-{GAME.value}", agent, envs, policy, game)
