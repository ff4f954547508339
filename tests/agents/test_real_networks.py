"""Layers, transforms and bad data that users bring, on the kernels that `jit_compile` chooses."""

import functools
import gc
import re
import weakref

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_agents.agents.dqn import dqn_agent
from tf_agents.networks import sequential
from tf_agents.trajectories import time_step

import tfper
from benchmarks import networks, with_networks, workload
from tests.support import agents, buffers, processes
from tfper._xla import tuning

layers, slow = tf_keras.layers, pytest.mark.slow
KERNELS = [True, False]


def on_images(torso=(), optimizer=None, **changes):
    """Returns a DQN for images of 6x6x1, and a buffer with 8 steps."""
    tf_keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    arrays = {
        "observations": random.random([8, 6, 6, 1], np.float32),
        "actions": random.integers(2, size=8),
        "rewards": random.random(8),
        "terminals": np.arange(8) == 7,
    }
    agent = dqn_agent.DqnAgent(
        time_step.time_step_spec(tf.TensorSpec([6, 6, 1])),
        agents.CHOICE,
        sequential.Sequential([*torso, layers.Flatten(), layers.Dense(2)]),
        optimizer or agents.adam(),
        train_step_counter=tf.Variable(np.int64(0)),
    )
    return agent, tfper.from_d4rl(arrays | changes, 8, seed=0)


def augmenting(function):
    def transform(replay, batch, info):
        batch.frame["observation"] = function(batch.frame["observation"])
        return batch

    return transform


def runner_of(agent, replay, **options):
    """Returns a function that trains through `make_act`, and returns the `LossInfo`."""
    act = tfper.make_act(agent.policy, tfper.make_train_step(agent, replay, 8, **options))
    observation = np.zeros(agent.time_step_spec.observation.shape)
    return lambda: (act(observation), act.loss_info)[1], act


def line_of(step, stage):
    (line,) = [x for x in str(step).splitlines() if x.startswith(f"{stage}:")]
    return line


def cropped(images):
    return tf.image.random_crop(tf.pad(images, [[0, 0], [2, 2], [2, 2], [0, 0]]), images.shape)


def traced_before():
    noisy = tf.function(lambda images: images + tf.random.normal(images.shape))
    noisy(tf.zeros([8, 6, 6, 1]))
    return noisy


AUGMENTATIONS = {
    "crop": (lambda: cropped, "compile it at every call, since Slice needs"),
    "translation": (
        lambda: functools.partial(layers.RandomTranslation(0.3, 0.3), training=True),
        "XLA lacks the op ImageProjectiveTransformV3",
    ),
    "traced_before": (traced_before, "XLA (no op"),
}


@pytest.mark.parametrize("name", AUGMENTATIONS)
@pytest.mark.slow
def test_an_augmentation_trains_on_kernels_that_suit_it_and_follows_the_seed(name):
    make, reason = AUGMENTATIONS[name]

    def errors():
        agent, replay = on_images(rewards=np.zeros(8))
        replay.update_priorities(np.arange(1, 8), np.zeros(7))
        transform = augmenting(make())
        step = tfper.make_train_step(agent, replay, 8, transform=transform, jit_compile="auto")
        assert reason in line_of(step, "transform")
        return [tuple(step().extra.td_error.numpy()) for _ in range(3)]

    first = errors()
    assert first == errors() and len(set(first)) == 3


@pytest.mark.slow
def test_true_names_auto_for_what_xla_lacks_or_would_compile_again():
    def step(name):
        transform = augmenting(AUGMENTATIONS[name][0]())
        return tfper.make_train_step(*on_images(), 8, transform=transform, jit_compile=True)

    with pytest.raises(ValueError, match=r'lacks the op ImageProjective.*jit_compile="auto"'):
        step("translation")()
    with pytest.warns(RuntimeWarning, match=r'at every call.*jit_compile="auto"'):
        str(step("crop"))


@pytest.mark.slow
def test_noise_from_numpy_is_refused_unless_a_numpy_function_makes_it():
    random = np.random.default_rng(0)

    def noisy(images):
        return images + random.random(images.shape, np.float32)

    with pytest.raises(ValueError, match=r"transform takes a value from Python.*np\.random"):
        runner_of(*on_images(), transform=augmenting(noisy))[0]()
    wrapped = augmenting(lambda images: tf.numpy_function(noisy, [images], tf.float32))
    train, act = runner_of(*on_images(), transform=wrapped)
    assert train().loss > 0 and "XLA lacks the op PyFunc" in line_of(act, "transform")


@pytest.mark.slow
def test_a_transform_may_branch_on_a_tensor():
    def transform(replay, batch, info):
        returns = batch.returns
        if tf.reduce_sum(returns) > 0:
            returns = tf.fill([len(returns)], 1000.0)
        return batch._replace(returns=returns)

    assert runner_of(*on_images(), transform=transform)[0]().extra.td_error[0] > 900


@pytest.mark.slow
def test_the_lstm_layer_of_keras_trains_as_in_eager_mode():
    def build():
        tf_keras.utils.set_random_seed(0)
        agent = agents.dqn(layers=[layers.LSTM(3, return_sequences=True, return_state=True)])
        return agent, agents.prepared(agent, [1, 3, 5, 0])

    agent, buffer = build()
    step = tfper.make_train_step(agent, buffer, 5, num_steps=3)
    expected = [step().loss for _ in range(3)]
    agent, buffer = build()
    step = tfper.make_train_step(agent, buffer, 5, num_steps=3, jit_compile="auto")
    np.testing.assert_allclose([step().loss for _ in range(3)], expected, 1e-5)


@slow
def test_xla_compiles_once_for_the_lstm_layer_and_for_a_random_crop(tmp_path):
    """XLA dumps a module each time that it compiles one."""
    script = """
import glob, sys
from tests.agents.test_real_networks import *
agent = agents.dqn(layers=[layers.LSTM(3, return_sequences=True, return_state=True)])
buffer = agents.prepared(agent, [1, 3, 5, 0])
recurrent = tfper.make_train_step(agent, buffer, 5, num_steps=3, jit_compile=True)
cropping, _ = runner_of(*on_images(), transform=augmenting(cropped))
for _ in range(3):
    recurrent(), cropping()
    print("modules", len(glob.glob(sys.argv[1] + "/*before_optimizations.txt")))
"""
    output = processes.python("-c", script, tmp_path, XLA_FLAGS=f"--xla_dump_to={tmp_path}")
    counts = re.findall(r"modules (\d+)", output)
    assert counts == counts[:1] * 3 and int(counts[0]) > 0


@pytest.mark.parametrize("jit_compile", ["auto", *KERNELS])
def test_relabel_is_refused_for_an_agent_with_longer_returns(jit_compile):
    goals = dict.fromkeys(["achieved_goal", "desired_goal"], np.ones([8, 2], np.float32))
    _, replay = on_images(observations=goals)
    steps = time_step.time_step_spec(dict.fromkeys(goals, tf.TensorSpec([2])))
    network = sequential.Sequential([layers.Lambda(lambda x: x["desired_goal"]), layers.Dense(2)])
    agent = dqn_agent.DqnAgent(steps, agents.CHOICE, network, agents.sgd(), n_step_update=3)

    def hindsight(replay, batch, info):
        return tfper.relabel(replay, batch, info.keys, lambda a, b: (a - b)[:, 0])

    train = tfper.make_train_step(agent, replay, 8, transform=hindsight, jit_compile=jit_compile)
    with pytest.raises(ValueError, match="train with n_step=1"):
        str(tfper.make_act(agent.policy, train))


def assert_raises_and_changes_nothing(words, agent, replay, **options):
    """Returns the step."""
    train, act = runner_of(agent, replay, **options)
    str(act)  # The optimizer makes its slots.
    before = agents.state(agent), replay.priorities(np.arange(8)).numpy().tolist()
    with pytest.raises(tf.errors.InvalidArgumentError, match=words):
        train()
    assert (agents.state(agent), replay.priorities(np.arange(8)).numpy().tolist()) == before
    return train


BAD_GRADIENT = "A gradient is inf or nan"
BAD_DATA = {
    "reward": ({"rewards": np.full(8, np.nan)}, "Loss is inf or nan"),
    "observation": ({"observations": np.full([8, 6, 6, 1], np.nan, np.float32)}, "inf or nan"),
    "action": ({}, "index is out of range"),
}


@pytest.mark.parametrize("jit_compile", [*KERNELS, pytest.param("auto", marks=slow)])
@pytest.mark.parametrize("name", BAD_DATA)
@pytest.mark.slow
def test_bad_data_raises_and_changes_neither_agent_nor_priorities(name, jit_compile):
    changes, words = BAD_DATA[name]
    torso = [layers.Conv2D(2, 3, activation="relu"), layers.BatchNormalization()]
    agent, replay = on_images(torso, **changes)
    if name == "action":
        replay.update_frames(np.arange(8), {"action": np.full(8, 2)})
    options = {"jit_compile": jit_compile, "gradient_steps": 2}
    train = assert_raises_and_changes_nothing(words, agent, replay, **options)

    good = {"action": np.zeros(8, int), "reward": np.ones(8), "observation": np.ones([8, 6, 6, 1])}
    replay.update_frames(np.arange(8), good)
    assert np.isfinite(train().loss) and agent.train_step_counter == 2


def hidden_by_pooling():
    images = np.ones([8, 6, 6, 1], np.float32)
    images[:, 2, 2] = np.nan
    return on_images([layers.Conv2D(2, 1), layers.MaxPool2D(3), layers.ReLU()], observations=images)


def root_of_zero(optimizer=None):
    torso = [layers.Conv2D(2, 3), layers.Lambda(lambda x: tf.sqrt(x - tf.stop_gradient(x)))]
    return on_images(torso, optimizer)


@pytest.mark.parametrize("jit_compile", KERNELS)
@pytest.mark.parametrize("make", [hidden_by_pooling, pytest.param(root_of_zero, marks=slow)])
def test_a_nan_gradient_of_a_finite_loss_raises_and_changes_nothing(make, jit_compile):
    agent, replay = make()
    assert_raises_and_changes_nothing(BAD_GRADIENT, agent, replay, jit_compile=jit_compile)


class Root(layers.Layer):
    """Only the gradient of its own weight is infinite."""

    def build(self, shape):
        self.zero = self.add_weight("zero", [1], initializer="zeros")

    def call(self, x):
        return x + tf.sqrt(self.zero)


def as_on_a_gpu(optimizer):
    """With a GPU, Keras updates each variable in a compiled call of its own."""
    optimizer.jit_compile = True
    return optimizer


@slow
@pytest.mark.parametrize("jit_compile", KERNELS)
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_no_variable_is_updated_before_a_later_ones_gradient_is_checked(name, jit_compile):
    optimizer = as_on_a_gpu(getattr(tf_keras.optimizers, name)())
    agent, replay = on_images([layers.Conv2D(2, 3), Root()], optimizer)
    assert_raises_and_changes_nothing(BAD_GRADIENT, agent, replay, jit_compile=jit_compile)


@slow
@pytest.mark.parametrize("jit_compile", KERNELS)
def test_an_optimizer_learns_the_same_with_a_call_for_each_variable(jit_compile):
    weights = []
    for prepare in [as_on_a_gpu, lambda optimizer: optimizer]:
        optimizer = prepare(tf_keras.optimizers.AdamW(0.01, weight_decay=1.0))
        agent, replay = on_images([layers.Conv2D(2, 3)], optimizer)
        train, _ = runner_of(agent, replay, jit_compile=jit_compile, gradient_steps=3)
        train()
        weights.append(np.concatenate([np.ravel(x) for x in agent.trainable_variables]))
    np.testing.assert_allclose(weights[0], weights[1], atol=1e-6)


class ReplacingNan(tf_keras.optimizers.SGD):
    def update_step(self, gradient, variable):
        super().update_step(tf.where(tf.math.is_finite(gradient), gradient, 0.0), variable)


def replacing_nan_as_on_a_gpu():
    return as_on_a_gpu(ReplacingNan())


def scaling_loss():
    return tf_keras.mixed_precision.LossScaleOptimizer(agents.adam())


@slow
@pytest.mark.parametrize("jit_compile", KERNELS)
@pytest.mark.parametrize("make_optimizer", [ReplacingNan, replacing_nan_as_on_a_gpu, scaling_loss])
def test_an_optimizer_may_deal_with_nan_gradients_itself(make_optimizer, jit_compile):
    agent, replay = root_of_zero(optimizer=make_optimizer())
    train, _ = runner_of(agent, replay, jit_compile=jit_compile)
    assert np.isfinite([train().loss, train().loss]).all() and agent.train_step_counter == 2
    assert all(np.isfinite(weights).all() for weights in agent.trainable_variables)


@slow
@pytest.mark.parametrize("caller", ["graph", "xla"])
def test_a_loss_scale_falls_after_a_nan_gradient_in_the_users_function_too(caller):
    optimizer = scaling_loss()
    agent, replay = root_of_zero(optimizer)
    buffers.run_in(caller, tfper.make_train_step(agent, replay, 8))()
    assert optimizer.loss_scale == optimizer.initial_scale / 2


@pytest.mark.parametrize("device", ["cpu", "accelerator"])
@pytest.mark.parametrize("name", agents.slow_except("sac"))
@pytest.mark.slow
def test_no_agent_learns_from_a_nan_reward_inside_the_users_compiled_function(
    name, device, monkeypatch
):
    if device == "accelerator":
        monkeypatch.setattr(tuning, "for_device", lambda _: tuning.ACCELERATOR)
    agent = agents.KINDS[name](optimizer=agents.adam, train_step_counter=tf.Variable(np.int64(0)))
    buffer = agents.prepared(agent)
    step = buffers.run_in("xla", tfper.make_train_step(agent, buffer, 5))
    step()
    before = agents.state(agent)
    agents.fill(buffer, [np.nan] * 8)
    assert np.isnan(step().loss) and agents.state(agent) == before


@pytest.mark.parametrize(("reward", "words"), [(np.nan, "A gradient is inf"), (1.0, "Loss is inf")])
def test_an_agent_without_a_check_of_its_own_keeps_its_weights_too(reward, words):
    class Unchecked(dqn_agent.DqnAgent):
        def _train(self, experience, weights):
            with tf.GradientTape() as tape:
                loss_info = self._loss(experience, weights=weights)
            self._optimizer.minimize(loss_info.loss, self._q_network.trainable_weights, tape)
            return loss_info._replace(loss=loss_info.loss * np.nan)

    agent = agents.dqn(Unchecked)
    buffer = agents.prepared(agent, [reward] * 3)
    with pytest.raises(tf.errors.InvalidArgumentError, match=words):
        tfper.make_train_step(agent, buffer, 5, error_fn="parent", jit_compile="auto")()
    assert not agent._q_network.variables[0].numpy().any()


@pytest.mark.parametrize("jit_compile", KERNELS)
@pytest.mark.slow
def test_with_nothing_to_draw_act_changes_nothing(jit_compile):
    agent = agents.dqn(optimizer=agents.adam)
    buffer = agents.prepared(agent)
    train, _ = runner_of(agent, buffer, jit_compile=jit_compile)
    assert train().loss > 0
    before = agents.state(agent)
    for empty in lambda: buffer.update_priorities([0, 1], [0, 0]), buffer.clear:
        empty()
        assert train().loss == 0 and agents.state(agent) == before


@pytest.mark.slow
def test_tensorflows_kernels_write_the_agents_own_summaries_when_they_are_due(tmp_path):
    agent, replay = on_images()
    train, _ = runner_of(agent, replay, jit_compile=False)
    train()
    writer, step = tf.summary.create_file_writer(str(tmp_path)), 0
    with writer.as_default(), tf.summary.record_if(lambda: step % 2 == 0):
        for step in range(1, 5):  # noqa: B007
            train()
    writer.close()
    events = tf.compat.v1.train.summary_iterator(str(next(tmp_path.iterdir())))
    written = [(value.tag, event.step) for event in events for value in event.summary.value]
    assert [at for tag, at in written if tag.endswith("reg_loss")] == [2, 4]


def test_only_stock_agents_and_optimizers_get_a_merged_kernel():
    class Subclass(dqn_agent.DqnAgent):
        pass

    class Optimizer(tf_keras.optimizers.SGD):
        pass

    def merged_updates(agent):
        step = tfper.make_train_step(agent, agents.prepared(agent), 5)
        graph = buffers.run_in("xla", step).get_concrete_function().graph.as_graph_def()
        functions = [x for x in graph.library.function if "tfper" not in x.signature.name]
        return sum(node.op == "Case" for function in functions for node in function.node_def)

    others = agents.dqn(Subclass), agents.dqn(optimizer=Optimizer)
    assert merged_updates(agents.dqn()) == (0 if buffers.FOR_ACCELERATOR else 1)
    assert [merged_updates(agent) for agent in others] == [0, 0]


def test_printing_shows_the_kernels_of_each_stage_and_why():
    _, act = runner_of(*on_images([layers.DepthwiseConv2D(3)]))
    assert line_of(act, "draw") == "draw: on CPU:0, XLA (a buffer's programs are always compiled)"
    if not buffers.FOR_ACCELERATOR:
        assert re.search("TensorFlow's kernels.*XLA is slow at Depthwise", line_of(act, "learn"))
    _, act = runner_of(*on_images(), jit_compile=False)
    assert line_of(act, "act") == "act: on CPU:0, TensorFlow's kernels (jit_compile=False)"
    assert "plain Python" in str(tfper.make_train_step(*on_images(), 8))


def graphs_of_stages():
    graphs = [x for x in gc.get_objects() if isinstance(x, tf.Graph)]
    return weakref.WeakSet(x for x in graphs if "stage_" in getattr(x, "name", ""))


def test_a_dropped_step_frees_its_agent_and_its_graphs():
    """Older versions of TensorFlow themselves keep each graph that applies a Keras optimizer."""
    earlier = graphs_of_stages()
    optimizer = agents.adam() if buffers.NEWEST_XLA else tf.compat.v1.train.AdamOptimizer()
    agent, replay = on_images(optimizer=optimizer)
    train, act = runner_of(agent, replay)
    train()
    weights = weakref.ref(agent._q_network.variables[0])
    graphs = graphs_of_stages() - earlier
    assert graphs
    del agent, optimizer, replay, train, act
    gc.collect()
    gc.collect()
    assert weights() is None and not graphs


@slow
@pytest.mark.parametrize("name", [x for x in networks.TASKS if x != "bfloat16"])
def test_each_network_of_the_benchmark_trains_as_its_plain_step_does(name, monkeypatch):
    """Those that draw random numbers have other ones, so only their losses must be finite."""
    monkeypatch.setattr(with_networks, "NETWORK_WARM_UP", 64)
    assert tuple(networks.TASKS) == workload.NETWORK_NAMES

    def losses(jit_compile):
        tf_keras.utils.set_random_seed(0)
        networks.TASKS[name].actions.seed(0)
        step = with_networks.Loop(name).make_train_step(jit_compile=jit_compile)
        return [float(step().loss) for _ in range(3)]

    ours = losses("auto")
    assert np.isfinite(ours).all()
    if "sac" not in name and name not in ("td3", "dropout"):
        np.testing.assert_allclose(ours, losses(None), 2e-3)
