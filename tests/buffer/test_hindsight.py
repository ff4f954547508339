import collections

import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import tfper
from tests.support.buffers import FLAGS, run_in

GOAL = tf.TensorSpec([1])
SPEC = FLAGS | {
    "observation": {"achieved_goal": GOAL, "desired_goal": GOAL},
    "reward": tf.TensorSpec([]),
}


def filled():
    """Frame t has achieved t. A break follows 5, and the terminal 8 has no last observation."""
    buffer = tfper.PrioritizedReplay(SPEC, 1, 16, autoreset="same_step", windows="transitions")
    for time in range(12):
        goals = {"achieved_goal": [time], "desired_goal": [-1]}
        buffer.add(
            {"observation": goals, "reward": 100, "terminated": time == 8, "truncated": False}
        )
        if time == 5:
            buffer.end_episodes()
    return buffer


def distance(achieved, goal):
    return (goal - achieved)[:, 0]


def test_goals_come_evenly_from_the_rest_of_the_episode(mode):
    buffer, keys = filled(), np.tile([0, 3, 7, 8], 1024)

    def relabelled():
        batch, _ = buffer.read_transitions(keys, gamma=0.5)
        return tfper.relabel(
            buffer, batch, keys, distance, probability=0.75, horizon=4, seed=[1, 2]
        )

    batch = run_in(mode, relabelled)()
    goals = batch.frame["observation"]["desired_goal"].numpy()[:, 0]
    for key, later in {0: [1, 2, 3, 4], 3: [4, 5], 7: [8]}.items():
        counts = collections.Counter(goals[keys == key])
        assert sorted(counts) == [-1, *later]
        expected = [256] + [768 / len(later)] * len(later)
        assert stats.chisquare([counts[goal] for goal in sorted(counts)], expected).pvalue > 0.001
    assert (goals[keys == 8] == -1).all()
    assert (batch.next_frame["observation"]["desired_goal"][:, 0] == goals).numpy()[keys != 8].all()
    assert (batch.returns.numpy() == np.where(goals < 0, 100, goals - keys - 1)).all()


def test_longer_transitions_and_other_observations_are_refused():
    batch, _ = (buffer := filled()).read_transitions([0], 2, gamma=0.5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="n_step=1"):
        tfper.relabel(buffer, batch, [0], distance)
    with pytest.raises(ValueError, match="achieved_goal"):
        tfper.relabel(tfper.PrioritizedReplay(GOAL, 1), batch, [0], distance)
    batch, _ = buffer.read_transitions([0, 1], gamma=0.5)
    with pytest.raises(ValueError, match="keys has shape"):
        tfper.relabel(buffer, batch, [0], distance)
    with pytest.raises(ValueError, match="seed must be a pair"):
        tfper.relabel(buffer, batch, [0, 1], distance, seed=3)


def test_longer_transitions_are_refused_while_a_graph_is_traced():
    buffer = filled()

    def relabelled():
        batch, info = buffer.sample_transitions(4, 3, gamma=0.5)
        return tfper.relabel(buffer, batch, info.keys, distance)

    with pytest.raises(ValueError, match="n_step=1"):
        run_in("xla", relabelled)()


def test_a_row_that_reaches_its_new_goal_becomes_a_terminal():
    buffer, keys = filled(), np.tile([0, 3, 7, 8], 1024)
    batch, _ = buffer.read_transitions(keys, gamma=0.5)
    batch = tfper.relabel(buffer, batch, keys, distance, horizon=4, terminated_fn=tf.equal)
    is_terminal = (batch.returns.numpy() == 0) | (keys == 8)
    assert (batch.discounts.numpy() == 0.5 * ~is_terminal).all() and 0.5 < is_terminal.mean() < 0.7
