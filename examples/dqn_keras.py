"""Three-step double DQN on Gymnasium's CartPole-v1, with Keras 3 and no TF-Agents."""

import quiet  # noqa: F401

# isort: split
import gymnasium as gym
import keras
import numpy as np
import report
import tensorflow as tf
from absl import app, flags

import tfper

STEPS = flags.DEFINE_integer("steps", 40_000, "The most training steps.", lower_bound=1)
ROUND = flags.DEFINE_integer("round", 1_000, "Training steps between scores.", lower_bound=1)
ENVIRONMENTS = flags.DEFINE_integer("environments", 4, "Environments stepped side by side.")
BATCH_SIZE = flags.DEFINE_integer("batch_size", 128, "Windows in a training batch.")
SEED = flags.DEFINE_integer("seed", 0, "Seeds the network, the environments and the buffer.")
CURVE = flags.DEFINE_string("curve", "dqn_keras.png", "Where to save the learning curve.")

WARM_UP, N_STEP, GAMMA, TAU = 250, 3, 0.995, 0.02
# A frame holds the observation acted on and what the step returned. The next observation is that of
# the next frame, so each is stored once.
FRAME = {
    "observation": tf.TensorSpec([4]),
    "action": tf.TensorSpec([], tf.int64),
    "reward": tf.TensorSpec([]),
    "terminated": tf.TensorSpec([], tf.bool),
    "truncated": tf.TensorSpec([], tf.bool),
}


def make_network() -> keras.Model:
    hidden = [keras.layers.Dense(64, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input([4]), *hidden, keras.layers.Dense(2)])


def main(_: list[str]) -> None:
    keras.utils.set_random_seed(SEED.value)
    envs = gym.make_vec("CartPole-v1", ENVIRONMENTS.value)
    online, target = make_network(), make_network()
    target.set_weights(online.get_weights())
    optimizer = keras.optimizers.Adam(
        keras.optimizers.schedules.PolynomialDecay(1e-3, STEPS.value, 1e-5)
    )
    optimizer.build(online.trainable_variables)
    buffer = tfper.PrioritizedReplay(
        FRAME,
        batch_size=envs.num_envs,
        max_length=50_000,
        autoreset=envs.metadata["autoreset_mode"],  # No return then reaches into another episode.
        num_steps=N_STEP + 1,
    )

    @tf.function(jit_compile=True)
    def act(observations: tf.Tensor) -> tf.Tensor:
        return tf.argmax(online(observations), axis=1)

    @tf.function(jit_compile=True)
    def train_step() -> None:
        batch, info = buffer.sample(BATCH_SIZE.value)
        first, last = batch["observation"][:, 0], batch["observation"][:, -1]
        returns, discounts = tfper.n_step_return(
            batch["reward"][:, :-1], batch["terminated"][:, :-1], GAMMA
        )
        targets = returns + discounts * tf.gather(target(last), act(last), batch_dims=1)
        with tf.GradientTape() as tape:
            errors = targets - tf.gather(online(first), batch["action"][:, 0], batch_dims=1)
            loss = tf.reduce_mean(info.weights * errors**2)
        weights = online.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        buffer.update_priorities(info.keys, errors)
        for slow, fast in zip(target.trainable_variables, weights, strict=True):
            slow.assign(slow + TAU * (fast - slow))

    random, (observation, _) = np.random.default_rng(SEED.value), envs.reset(seed=SEED.value)
    scores, progress = {}, keras.utils.Progbar(STEPS.value, stateful_metrics=["return"])
    for step in range(1 - WARM_UP, STEPS.value + 1):
        explore = random.random(envs.num_envs) < max(1 - 10 * step / STEPS.value, 0.05)
        action = np.where(explore, random.integers(2, size=envs.num_envs), act(observation))
        following, reward, terminated, truncated, _ = envs.step(action)
        values = observation, action, reward, terminated, truncated
        buffer.add_batch(dict(zip(FRAME, values, strict=True)))
        observation = following
        if step > 0:
            train_step()
            if step % ROUND.value == 0 or step == STEPS.value:
                scores[step] = report.gym_score(act, episodes=20)
                solved = scores[step] == report.BEST_SCORE
                progress.update(step, [("return", scores[step])], finalize=solved or None)
                if solved:  # DQN that trains on may lose the task again, prioritized or not.
                    break

    report.save_curve(CURVE.value, scores)
    report.print_score(act)


if __name__ == "__main__":
    app.run(main)
