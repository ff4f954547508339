"""Gives each environment noise of its own, where the policies of TD3 and DDPG add one to all."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import tensorflow as tf
from tf_agents.policies.gaussian_policy import GaussianPolicy
from tf_agents.policies.tf_policy import TFPolicy
from tf_agents.utils import common

from tfper._agents import private
from tfper._python.overrides import Function, overriding
from tfper._xla import internals


class NoiseByRow:
    """Holds the state of each row's Ornstein-Uhlenbeck process."""

    def __init__(self, policies: Sequence[TFPolicy], device: str) -> None:
        gaussians = [policy for policy in policies if isinstance(policy, GaussianPolicy)]
        self._distributions = [x for y in gaussians for x in private.noise_distributions(y)]
        self._device = device
        self._states: dict[tuple[common.OUProcess, int], tf.Variable] = {}

    @contextlib.contextmanager
    def installed(self, rows: int) -> Iterator[None]:
        def sample_rows(sample: Function) -> Function:
            return functools.partial(sample, sample_shape=[rows])

        def step_rows(_: Function) -> Function:
            return functools.partial(self._step, rows)

        with contextlib.ExitStack() as stack:
            for distribution in self._distributions:
                stack.enter_context(overriding(distribution, "sample", sample_rows))
            stack.enter_context(overriding(common.OUProcess, "__call__", step_rows))
            yield

    def _step(self, rows: int, process: common.OUProcess) -> tf.Tensor:
        shared, damping, stddev = private.ou_settings(process)
        if (process, rows) not in self._states:
            with tf.init_scope(), tf.device(self._device):
                zeros = tf.zeros([rows, *shared.shape], shared.dtype)
                self._states[process, rows] = internals.plain_variable(zeros, "noise")
        state = self._states[process, rows]
        noise = tf.random.normal(state.shape, stddev=stddev, dtype=state.dtype)
        return state.assign((1 - damping) * state + noise).read_value()
