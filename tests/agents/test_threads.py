"""Several threads make their first calls at once."""

import concurrent.futures
import threading

import numpy as np
import pytest
import tensorflow as tf

import tfper
from tests.support import agents


def at_once(*functions):
    barrier = threading.Barrier(len(functions))

    def run(function):
        barrier.wait()
        return function()

    with concurrent.futures.ThreadPoolExecutor(len(functions)) as pool:
        return list(pool.map(run, functions))


def test_on_one_policy():
    def epsilon():
        return 0.0

    agent = agents.dqn(epsilon_greedy=epsilon)
    agent._q_network.variables[0].assign(np.eye(2))
    policy, shared = agent.collect_policy, tfper.make_act(agent.collect_policy)
    acts = shared, shared, tfper.make_act(policy)
    steps = agents.time_step.restart(tf.eye(2), 2)

    def plain():
        return [policy.action(steps).action.numpy() for _ in range(20)][-1]

    results = at_once(*[lambda act=act: act(np.eye(2)) for act in acts], plain)
    assert [x.tolist() for x in results] == [[0, 1]] * 4
    assert policy._epsilon is epsilon


@pytest.mark.parametrize("jit_compile", [None, "auto", True, False])
@pytest.mark.parametrize("name", ["td3", "c51", "dqn"])
@pytest.mark.variants
@pytest.mark.slow
def test_on_one_step(name, jit_compile):
    agent = agents.KINDS[name](optimizer=agents.adam, train_step_counter=tf.Variable(np.int64(0)))
    step = tfper.make_train_step(agent, agents.prepared(agent), 5, jit_compile=jit_compile)
    act = tfper.make_act(agent.collect_policy, step)
    at_once(step, step, lambda: act([1, 0]), lambda: act([1, 0]))
    assert agent.train_step_counter == 4


def test_other_threads_keep_their_graphs_and_the_agents_own_methods():
    def waiting_loss(targets, predictions):
        seen.extend(at_once(lambda: traced(), lambda: agent._td_errors_loss_fn(3.0, 1.0)))
        return agents.half_square(targets, predictions)

    def loss(targets, predictions):
        is_ours = threading.current_thread() is threading.main_thread()
        return (waiting_loss if is_ours else agents.half_square)(targets, predictions)

    seen, traced = [], tf.function(tf.executing_eagerly, autograph=False)
    agent = agents.KINDS["ddpg"](td_errors_loss_fn=loss)
    agent.train = lambda *x, own=agent.train, **y: own(*x, **y)
    buffer = agents.prepared(agent)
    tfper.make_train_step(agent, buffer, 5)()
    assert seen == [False, 2] and buffer.priorities([0, 1]).numpy().tolist() == [1, 3]
