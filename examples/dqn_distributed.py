"""DQN under `tf.distribute`: Gym runs on the host, and each replica trains from its own shard."""

import os

os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")  # TF-Agents needs Keras 2.

import quiet  # noqa: F401

# isort: split
import dqn
import report
import tensorflow as tf
import tf_keras
from absl import app, flags
from tf_agents.drivers import dynamic_step_driver
from tf_agents.environments import batched_py_environment, tf_py_environment
from tf_agents.utils import common

import tfper

STRATEGY = flags.DEFINE_enum(
    "strategy", "mirrored", ["tpu", "mirrored", "multi_worker"], "multi_worker reads TF_CONFIG."
)
TPU = flags.DEFINE_string("tpu", "local", "The TPU's name. On a TPU VM it is 'local'.")
CPUS = flags.DEFINE_integer("cpus", 2, "Replicas for 'mirrored', if there is no GPU.")
STEPS = flags.DEFINE_integer("steps", 60_000, "The most training steps.", lower_bound=1)
ROUND = flags.DEFINE_integer("round", 2_000, "Training steps between scores.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 32, "Transitions in a batch, on each replica.")
SEED = flags.DEFINE_integer("seed", 0, "Seeds the network, the environments and the buffer.")
CURVE = flags.DEFINE_string("curve", "dqn_distributed.png", "Where to save the learning curve.")


def make_strategy() -> tf.distribute.Strategy:
    if STRATEGY.value == "tpu":
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(TPU.value)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return tf.distribute.TPUStrategy(resolver)
    if STRATEGY.value == "multi_worker":
        return tf.distribute.MultiWorkerMirroredStrategy()
    if tf.config.list_physical_devices("GPU"):
        return tf.distribute.MirroredStrategy()
    (cpu,) = tf.config.list_physical_devices("CPU")
    parts = [tf.config.LogicalDeviceConfiguration()] * CPUS.value
    tf.config.set_logical_device_configuration(cpu, parts)
    return tf.distribute.MirroredStrategy(tf.config.list_logical_devices("CPU"))


def main(_: list[str]) -> None:
    strategy = make_strategy()
    tf_keras.utils.set_random_seed(SEED.value)
    # One environment for each replica on this host, seeded by the replica's number.
    seeds = strategy.experimental_distribute_values_from_function(
        lambda context: 1000 * SEED.value + context.replica_id_in_sync_group
    )
    gym_envs = [dqn.load_cartpole(int(seed)) for seed in strategy.experimental_local_results(seeds)]
    env = tf_py_environment.TFPyEnvironment(
        batched_py_environment.BatchedPyEnvironment(gym_envs, multithreading=False)
    )

    with strategy.scope():
        model = dqn.Dqn(env.time_step_spec(), env.action_spec(), STEPS.value)
        agent = model.agent
        buffer = tfper.TFPrioritizedReplayBuffer(
            agent.collect_data_spec, 1, 100_000, windows="transitions", beta=model.beta
        )
    replica_step = tfper.make_train_step(agent, buffer, BATCH_SIZE.value)

    @common.function
    def train_step() -> None:  # A TPU's program takes this function's name, so it is no lambda.
        strategy.run(replica_step)

    # Outside `strategy.run`, `add_batch` gives each shard its slice of the environments.
    driver = dynamic_step_driver.DynamicStepDriver(env, agent.collect_policy, [buffer.add_batch])
    collect_step = common.function(driver.run)
    while buffer.num_frames() < 1000:
        collect_step()

    # Workers share their weights, and so stop together.
    for steps in report.rounds(model.act, STEPS.value, ROUND.value, CURVE.value):
        for _step in steps:
            collect_step()
            train_step()


if __name__ == "__main__":
    app.run(main)
