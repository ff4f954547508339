import cartpole
import dqn
import numpy as np
import pytest
import tensorflow as tf
from tf_agents.drivers import tf_driver
from tf_agents.trajectories import trajectory

import tfper
from tests.support import buffers


def demonstrate(steps):
    """Returns `[1, steps]` frames of a linear controller that keeps the pole up."""
    env, frames = cartpole.CartPole(1), []
    step, now = tf.function(env.step), env.reset()
    for _ in range(steps):
        action = np.int64(now.observation.numpy() @ [0.1, 0.5, 10, 2] > 0)
        before, now = now, step(action)
        parts = before.observation, action, (), now.step_type, now.reward, now.discount
        frames.append(trajectory.Trajectory(before.step_type, *parts))
    return tf.nest.map_structure(lambda *values: np.stack(values, 1), *frames)


@pytest.mark.slow
def test_demonstrations_outlast_the_environments_that_wrap():
    env = cartpole.CartPole(2)
    agent = dqn.Dqn(env.time_step_spec(), env.action_spec(), 1000).agent
    buffer = tfper.TFPrioritizedReplayBuffer(
        agent.collect_data_spec, 3, 100, lockstep=False, epsilon=0.1, seed=0
    )
    shown = demonstrate(100)
    buffer.add_sequence(shown, environments=[0])
    keys = buffer.keys(0).numpy()
    observers = [lambda frames: buffer.add_batch(frames, environments=[1, 2])]
    driver = tf_driver.TFDriver(env, agent.collect_policy, observers, max_steps=1)
    train_step = tfper.make_train_step(agent, buffer, 32)
    buffers.loop(lambda _: (driver.run(env.current_time_step()), train_step()))(tf.constant(500))

    items, info = buffer.sample(8192, 4)
    own = np.isin(info.keys, keys)
    assert info.ids.numpy()[~own].min() >= 400
    assert set(info.keys.numpy()[own]) == set(keys[:-3])
    np.testing.assert_array_equal(items.observation[own], shown.observation[0][info.ids[own]])
    assert len(set(buffer.priorities(keys).numpy())) > 50
