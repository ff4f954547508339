"""The programs in TF-Agents' wheel train with nothing changed but the buffer's class."""

import pytest

from tests.support import processes

SCRIPT = """
import importlib, sys, tensorflow as tf, tfper
from tf_agents.environments import suite_gym
from tf_agents.replay_buffers import tf_uniform_replay_buffer

made = []
class Recorded(tfper.TFPrioritizedReplayBuffer):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        made.append(self)
tf_uniform_replay_buffer.TFUniformReplayBuffer = Recorded

name, folder = sys.argv[1:]
program = importlib.import_module(f"tf_agents.agents.{name}.examples.v2.train_eval")
task = {"env_name": "Pendulum-v1", "env_load_fn": suite_gym.load} if name == "sac" else {}
loss = program.train_eval(
    folder, num_iterations=4, initial_collect_steps=20, batch_size=8, replay_buffer_capacity=100,
    num_eval_episodes=1, rb_checkpoint_interval=2, **task
).loss
tf.debugging.check_numerics(loss, "The loss")
print("steps", int(tf.compat.v1.train.get_global_step()), "frames", int(made[0].num_frames()))
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_it_trains_and_saves_the_buffer(name, tmp_path):
    *_, steps, _, frames = processes.python("-c", SCRIPT, name, tmp_path).split("steps")[-1].split()
    assert (int(steps), int(frames) >= 24) == (4, True)
    assert list((tmp_path / "train" / "replay_buffer").glob("ckpt-4.index"))
