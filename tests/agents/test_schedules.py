"""A value that a compiled program took from Python is followed, or refused by name."""

import types

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_agents.agents import DqnAgent, SacAgent
from tf_agents.policies import tf_policy
from tf_agents.trajectories import policy_step

import tfper
from tests.support import agents, subclasses
from tests.support.subclasses import filled

ROWS = np.tile([1.0, 0.0], (256, 1))
decay = tf_keras.optimizers.schedules.PolynomialDecay(1.0, 1, 0.0)
piecewise = tf_keras.optimizers.schedules.PiecewiseConstantDecay([0], [1.0, 0.0])


def preferring_0(**options):
    agent = agents.dqn(**options)
    agent._q_network.variables[0].assign(np.eye(2))
    return agent


def schedules(python, counter):
    """Each falls from 1 to 0 as the number or the variable rises from 0 to 1."""
    one = tf.Variable(1.0)
    return {
        "mixed": lambda: one * (1 - python.step),
        "number": lambda: 1 - python.step,
        "tensor": lambda: decay(python.step),
        "piecewise": lambda: piecewise(python.step),
        "mixed_piecewise": lambda: piecewise(0 * counter) * (1 - python.step),
        "branching": lambda: 0.0 if counter > 0 else 1.0,
        "variable": lambda: decay(counter),
        "numpy": lambda: max(0, 1 - counter.numpy()),
    }


KINDS = ["mixed", "number", "tensor", "variable", "numpy", "piecewise", "mixed_piecewise"]
KINDS += ["branching"]


@pytest.mark.parametrize("kind", [*KINDS, "temperature"])
@pytest.mark.parametrize("jit_compile", agents.BOTH_KERNELS)
def test_act_follows_a_schedule(kind, jit_compile):
    python, counter = types.SimpleNamespace(step=0), tf.Variable(np.int64(0))
    options = {"epsilon_greedy": schedules(python, counter).get(kind)}
    if kind == "temperature":
        options["boltzmann_temperature"] = lambda: 100 ** (1 - 2 * python.step)
    act = agents.acting(preferring_0(**options), jit_compile)
    assert 0.35 < act(ROWS).mean() < 0.65
    python.step = 1
    counter.assign(1)
    assert not act(ROWS).any()


def test_a_late_change_is_followed_within_500_calls():
    python = types.SimpleNamespace(step=0)
    act = tfper.make_act(preferring_0(epsilon_greedy=schedules(python, 0)["mixed"]).collect_policy)
    assert all(act(ROWS).any() for _ in range(1013))
    python.step = 1
    assert sum(act(ROWS).any() for _ in range(600)) < 500 and not act(ROWS).any()


@pytest.mark.parametrize("form", [np.array, list, tf.constant, "variable"])
@pytest.mark.parametrize("jit_compile", agents.BOTH_KERNELS)
@pytest.mark.variants
def test_each_environment_gets_its_own_epsilon(form, jit_compile):
    epsilons = [0.0, 1.0] * 64
    variable = tf.Variable(epsilons)
    schedule = (lambda: 1 * variable) if form == "variable" else lambda: form(epsilons)
    act = agents.acting(preferring_0(epsilon_greedy=schedule), jit_compile)
    assert "at the first call" in str(act)
    actions = act(ROWS[:128])
    assert not actions[::2].any() and 0.3 < actions[1::2].mean() < 0.7


class Constant(tf_policy.TFPolicy):
    """Its action is whatever `force` gives."""

    def __init__(self, force, factor=None):
        super().__init__(agents.TIME_STEP, agents.FORCE)
        self.force, self.factor = force, factor

    def _action(self, time_step, policy_state, seed):
        if self.factor:
            self.force *= self.factor
        force = self.force() if callable(self.force) else self.force
        return policy_step.PolicyStep(force + 0 * time_step.observation[:, :1], (), ())


def test_a_schedule_may_have_any_name():
    forces = [0.5]
    act = tfper.make_act(Constant(lambda: forces[-1]))
    for force in 0.25, -1:
        forces.append(force)
        assert act([0, 0]) == force


def test_a_schedule_that_is_an_object_keeps_its_class_while_it_is_traced():
    class Force:
        size = 0.5

        def __call__(self):
            return self.size

    class Choosy(Constant):
        def _action(self, *arguments, **keywords):
            step = super()._action(*arguments, **keywords)
            return step if isinstance(self.force, Force) else step._replace(action=-step.action)

    force = Force()
    act = tfper.make_act(Choosy(force))
    for force.size in 0.5, 0.25:
        assert act([0, 0]) == force.size


def test_a_policy_that_changes_itself_runs_as_plain_python():
    act = tfper.make_act(Constant(1.0, factor=0.5))
    with pytest.warns(RuntimeWarning, match=r"Constant\.force changes at each call"):
        assert [act([0, 0]).item() for _ in range(3)] == [0.5, 0.25, 0.125]
    assert str(act) == "act: plain Python (it changes Constant.force)"


def test_a_schedule_may_read_its_owners_attributes():
    policy = Constant(lambda: policy.level)
    policy.level, act = 0.0, tfper.make_act(policy)
    for policy.level in 0.5, 0.25, 1:
        assert act([0, 0]) == policy.level


@pytest.mark.slow
def test_a_changed_attribute_is_refused_if_the_program_has_read_it():
    agent = preferring_0(epsilon_greedy=lambda: 1.0, optimizer=subclasses.legacy_adam)
    agent.episodes, agent.spare_optimizer = 0, subclasses.legacy_adam()
    agent.train = tf.autograph.experimental.do_not_convert(agent.train)
    act = tfper.make_act(agent.collect_policy, tfper.make_train_step(agent, filled(agent), 4))
    for agent.episodes in range(9):
        act([1, 0])
        agent.train = tf.autograph.experimental.do_not_convert(agent.train)
        agent.spare_optimizer.apply_gradients([(tf.zeros([]), tf.Variable(0.0))])
    for owner, name in [
        (agent.collect_policy, "_epsilon"),
        (agent, "_gamma"),
        (agent, "_gradient_clipping"),
    ]:
        before = getattr(owner, name)
        setattr(owner, name, 0.5)
        with pytest.raises(RuntimeError, match=rf"\.{name} has changed.*tf\.Variable"):
            act([1, 0])
        setattr(owner, name, before)
        act([1, 0])
    agent._optimizer.learning_rate = 0.5  # That assigns a variable.
    act([1, 0])
    agent._optimizer.learning_rate = decay
    with pytest.raises(RuntimeError, match=r"Adam\.learning_rate has changed"):
        act([1, 0])


def test_a_change_inside_an_array_is_refused():
    act = tfper.make_act(preferring_0(epsilon_greedy=(epsilons := np.ones(256))).collect_policy)
    act(ROWS)
    epsilons *= 0.5
    with pytest.raises(RuntimeError, match="_epsilon has changed"):
        act(ROWS)


def test_the_noise_of_ddpg_can_be_turned_down():
    policy = agents.KINDS["ddpg"]().collect_policy
    act = tfper.make_act(policy)
    assert act(ROWS).std() > 0.1
    policy._ou_process._stddev = 0.0
    assert act(ROWS).std() == pytest.approx(0, abs=1e-6)


def trained(kind, way, folder, what):
    """Returns the weights after three calls of two steps, while a schedule falls."""
    python, counter = types.SimpleNamespace(step=0.0), tf.Variable(np.int64(0))
    scale = tf.Variable(1.0)
    schedule = {
        "mixed": lambda: scale / (1 + python.step + tf.cast(counter, tf.float32) * python.step),
        "number": lambda: 1 / (1 + python.step),
        "tensor": lambda: decay(python.step / 4),
        "numpy": lambda: 1 / (1 + counter.numpy()),
    }[kind]
    optimizers = {
        "beta": agents.sgd,
        "legacy": lambda: tf_keras.optimizers.legacy.SGD(lambda: schedule() / 10),
        "wrapped": lambda: tf_keras.mixed_precision.LossScaleOptimizer(optimizers["legacy"]()),
        "v1": lambda: tf.compat.v1.train.GradientDescentOptimizer(lambda: schedule() / 10),
    }
    agent = subclasses.build(DqnAgent, optimizers[what], train_step_counter=counter)
    buffer = filled(agent, **{"beta": schedule} if what == "beta" else {})
    if way == "learner":
        learner = tfper.PrioritizedLearner(str(folder), counter, agent, buffer, 6)
        call = lambda: learner.run(2)  # noqa: E731
    else:
        jit_compile = {"eager": None, "auto": "auto", "act": False}[way]
        call = step = tfper.make_train_step(
            agent, buffer, 6, gradient_steps=2, jit_compile=jit_compile
        )
    if way == "act":
        act = tfper.make_act(agent.policy, step)
        call = lambda: act([1, 0])  # noqa: E731
    for python.step in 0.0, 1.0, 2.0:
        call()
    return np.concatenate([np.ravel(x) for x in agent.trainable_variables])


QUICK = {("beta", "tensor", "auto"), ("legacy", "mixed", "auto")}


@pytest.mark.parametrize(
    ("what", "kind", "way"),
    [
        pytest.param(what, kind, way, marks=[pytest.mark.slow] * ((what, kind, way) not in QUICK))
        for what in ("beta", "legacy", "wrapped", "v1")
        for kind in ("mixed", "number", "tensor", "numpy")
        for way in ("auto", "act", "learner")
    ],
)
@pytest.mark.slow
def test_a_step_follows_a_schedule_as_it_does_in_eager_mode(what, kind, way, tmp_path):
    expected = trained(kind, "eager", tmp_path, what)
    np.testing.assert_allclose(trained(kind, way, tmp_path, what), expected, 1e-4, 1e-6)


@pytest.mark.parametrize("what", ["beta", "learning_rate"])
@pytest.mark.parametrize(("jit_compile", "callers_xla"), [(None, 0), (None, 1), ("auto", 0)])
@pytest.mark.variants
@pytest.mark.slow
def test_the_users_own_function_refuses_a_schedule_from_python(what, jit_compile, callers_xla):
    rate = (lambda: decay(0)) if what == "learning_rate" else 0.1
    agent = subclasses.build(DqnAgent, lambda: tf_keras.optimizers.legacy.SGD(rate))
    buffer = filled(agent, **{"beta": lambda: decay(0)} if what == "beta" else {})
    step = tfper.make_train_step(agent, buffer, 6, jit_compile=jit_compile)
    with pytest.raises(TypeError, match=rf"schedule {what}.* from Python.*train_step_counter"):
        tf.function(step, jit_compile=bool(callers_xla))()


def test_a_changed_attribute_of_a_rate_schedule_is_refused():
    class OnPlateau(tf_keras.optimizers.schedules.LearningRateSchedule):
        rate = 0.1

        def __call__(self, step):
            return self.rate

    schedule = OnPlateau()
    agent = agents.dqn(optimizer=lambda: tf_keras.optimizers.SGD(schedule))
    step = tfper.make_train_step(agent, agents.prepared(agent), 5, jit_compile="auto")
    step()
    schedule.rate = 0.01
    with pytest.raises(RuntimeError, match=r"OnPlateau\.rate has changed"):
        step()


@pytest.mark.slow
def test_a_schedule_that_a_gradient_passes_through_is_refused_once_it_differs():
    class Decaying(DqnAgent):
        def _loss(self, *arguments, **keywords):
            loss_info = super()._loss(*arguments, **keywords)
            return loss_info._replace(loss=loss_info.loss + self.penalty())

    agent, rates = agents.dqn(Decaying), [1.0]
    agent.penalty = lambda: rates[-1] * tf.reduce_sum(agent._q_network.variables[0] + 1)
    buffer = agents.prepared(agent)
    step = tfper.make_train_step(agent, buffer, 5, error_fn="parent", jit_compile="auto")
    step()
    np.testing.assert_allclose(agent._q_network.variables[0][:, 1], -agents.STEP_SIZE)
    rates.append(2.0)
    with pytest.raises(RuntimeError, match=r"penalty of Decaying uses a Python value.*gradient"):
        step()


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", ["auto", True, False, None])
def test_a_beta_on_the_agents_counter_moves_under_sac(jit_compile):
    agent = subclasses.build(SacAgent)
    buffer = filled(agent, beta=lambda: decay(agent.train_step_counter))
    tfper.make_train_step(agent, buffer, 6, jit_compile=jit_compile)()
    assert buffer.beta == 0
