"""The DQN of `examples/dqn.py` in JAX, on flashbax and optax, from Python and in a compiled loop.

It is a three-step double DQN with prioritized replay. Its returns stop at a terminal, and a row
that starts on the frame of a reset counts for nothing.
"""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import jax_peers, protocol
from benchmarks.protocol import Timer
from benchmarks.workload import BETA, DQN_FRAMES, DQN_WARM_UP, GAMMA, Case

_N_STEP, _TAU, _WIDTHS = 3, 0.01, (4, 64, 64, 2)
_FASTEST_GENERATOR = "philox4x32"
_OPTIMIZER = optax.adam(optax.linear_schedule(1e-3, 1e-5, DQN_FRAMES))
_EXPLORATION = optax.linear_schedule(1.0, 0.05, DQN_FRAMES // 10)


class State(NamedTuple):
    weights: Any
    target: Any
    optimizer: Any
    replay: Any
    key: jax.Array
    steps: jax.Array


def _frame(observation: Any, action: Any, reward: Any, ends: Any) -> dict[str, Any]:
    """`ends` has three flags: terminated, truncated, and whether this step only resets."""
    return {"observation": observation, "action": action, "reward": reward, "ends": ends}


def _start(case: Case) -> tuple[Any, State]:
    buffer = jax_peers.flashbax_buffer(DQN_FRAMES, case.batch, "cpu", _N_STEP + 1, 1)
    frame = _frame(jnp.zeros(4), jnp.int32(0), jnp.float32(0), jnp.zeros(3, bool))
    initializer = jax.nn.initializers.glorot_uniform()
    weights = [
        (initializer(jax.random.key(i), _WIDTHS[i : i + 2]), jnp.zeros(_WIDTHS[i + 1]))
        for i in range(3)
    ]
    parts = weights, weights, _OPTIMIZER.init(weights), buffer.init(frame)
    parts = jax.tree.map(lambda x: jnp.array(x, jnp.asarray(x).dtype), parts)  # Strongly typed.
    return buffer, State(*parts, jax.random.key(0, impl=_FASTEST_GENERATOR), jnp.int32(0))  # type: ignore[call-arg]


def _values(weights: Any, x: jax.Array) -> jax.Array:
    for kernel, bias in weights[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    return x @ weights[-1][0] + weights[-1][1]


def _update(buffer: Any, state: State) -> State:
    key, subkey = jax.random.split(state.key)
    sample = buffer.sample(state.replay, subkey)
    windows, rows = sample.experience, jnp.arange(len(sample.indices))
    weights = (sample.probabilities / sample.probabilities.min()) ** -BETA
    discounts = jnp.cumprod(GAMMA * ~windows["ends"][:, :-1, 0], 1)
    returns = windows["reward"][:, 0] + (windows["reward"][:, 1:-1] * discounts[:, :-1]).sum(1)
    first, last = windows["observation"][:, 0], windows["observation"][:, -1]
    best = _values(state.weights, last).argmax(1)
    targets = returns + discounts[:, -1] * _values(state.target, last)[rows, best]

    def loss(online: Any) -> tuple[jax.Array, jax.Array]:
        errors = targets - _values(online, first)[rows, windows["action"][:, 0]]
        errors *= ~windows["ends"][:, 0, 2]
        return (weights * optax.huber_loss(errors)).mean(), errors

    gradients, errors = jax.grad(loss, has_aux=True)(state.weights)
    changes, optimizer = _OPTIMIZER.update(gradients, state.optimizer)
    online = optax.apply_updates(state.weights, changes)
    # Unless the new priorities depend on the weights, XLA copies the tree twice.
    priorities = jnp.abs(errors) + 1e-6 * (1 + jnp.minimum(weights, 0))
    replay = buffer.set_priorities(state.replay, sample.indices, priorities)
    target = optax.incremental_update(online, state.target, _TAU)
    return State(online, target, optimizer, replay, key, state.steps + 1)


def _add_train_and_act(
    buffer: Any, updates: int, state: State, frame: Any, observation: jax.Array
) -> tuple[State, jax.Array]:
    frame = jax.tree.map(lambda x: x[None, None], frame)
    # Without the barrier, XLA fuses the add into the gathers, and copies two fields twice.
    state = state._replace(replay=jax.lax.optimization_barrier(buffer.add(state.replay, frame)))
    if updates > 1:
        state = jax.lax.fori_loop(0, updates, lambda _, x: _update(buffer, x), state)
    elif updates:
        state = _update(buffer, state)
    key, subkey = jax.random.split(state.key)
    explores, random = jax.random.uniform(subkey, [2])
    greedy = _values(state.weights, observation).argmax()
    action = jnp.where(explores < _EXPLORATION(state.steps), random < 0.5, greedy)
    return state._replace(key=key), action.astype(jnp.int32)


def from_python(case: Case, updates: int) -> Timer:
    """Each step of Gymnasium's CartPole is one donated call, which takes one array from NumPy."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    (buffer, state), envs = _start(case), gym.make_vec("CartPole-v1", 1)

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def call(updates: int, state: State, x: jax.Array) -> tuple[State, jax.Array]:
        frame = _frame(x[:4], x[8].astype(jnp.int32), x[9], x[10:] > 0)
        state, action = _add_train_and_act(buffer, updates, state, frame, x[4:8])
        return state, action[None]

    observation, action, resets = envs.reset()[0], np.zeros(1, np.int32), np.zeros(1, bool)

    def iteration(updates: int) -> None:
        nonlocal state, observation, action, resets
        following, reward, terminated, truncated, _ = envs.step(action)
        parts = observation[0], following[0], action, reward, terminated, truncated, resets
        state, chosen = call(updates, state, np.concatenate(parts, dtype=np.float32))
        observation, action, resets = following, np.asarray(chosen), terminated | truncated

    with ThreadPoolExecutor(1) as other_thread:  # Compiling there is faster later, as for tfper.
        list(other_thread.map(iteration, [0] * DQN_WARM_UP + [updates]))
    return protocol.repeat(lambda: iteration(updates))


def _advance(cart: jax.Array, action: jax.Array) -> jax.Array:
    """One Euler step, with the constants of Gym's CartPole-v1."""
    _, speed, angle, spin = cart
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    push = (jnp.where(action == 1, 10.0, -10.0) + 0.05 * spin**2 * sin) / 1.1
    spin_rate = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    return cart + 0.02 * jnp.stack([speed, push - 0.05 * spin_rate * cos / 1.1, spin, spin_rate])


def compiled(case: Case) -> Timer:
    """The whole loop is one program, with CartPole in JAX."""
    buffer, state = _start(case)

    def turn(updates: int, _: jax.Array, carry: Any) -> Any:
        state, cart, age, action, resets = carry
        key, subkey = jax.random.split(state.key)
        fresh = jax.random.uniform(subkey, [4], minval=-0.05, maxval=0.05)
        moved, age = jnp.where(resets, fresh, _advance(cart, action)), (age + 1) * ~resets
        fallen = (jnp.abs(moved[0]) > 2.4) | (jnp.abs(moved[2]) > math.radians(12))
        ends = jnp.stack([fallen, age >= 500, resets])
        frame = _frame(cart, action, jnp.float32(~resets), ends)
        state, action = _add_train_and_act(buffer, updates, state._replace(key=key), frame, moved)
        return state, moved, age, action, ends[:2].any()

    carry = state, jnp.zeros(4), jnp.int32(0), jnp.int32(0), jnp.bool_(False)
    carry = jax.lax.fori_loop(0, DQN_WARM_UP, functools.partial(turn, 0), carry)
    return jax_peers.timer(functools.partial(turn, 1), carry)


WORK: dict[str, Callable[[Case], Timer]] = {
    "dqn_from_python": functools.partial(from_python, updates=1),
    "dqn_eight_updates": functools.partial(from_python, updates=8),
    "dqn_compiled": compiled,
}
