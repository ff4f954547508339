"""DQN with TF-Agents' Actor and Learner. Kill it at any time, and run it again to resume."""

import os

os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")  # TF-Agents needs Keras 2.

import quiet  # noqa: F401

# isort: split
import dqn
import report
import tf_keras
from absl import app, flags
from tf_agents.policies import py_tf_eager_policy
from tf_agents.train import actor
from tf_agents.train.utils import spec_utils

import tfper

ROOT = flags.DEFINE_string("root_dir", None, "Holds checkpoints and summaries.", required=True)
STEPS = flags.DEFINE_integer("steps", 60_000, "The most training steps.", lower_bound=1)
ROUND = flags.DEFINE_integer("round", 2_000, "Training steps between saves.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 64, "Transitions in a training batch.")
SEED = flags.DEFINE_integer("seed", 0, "Seeds the network, the environment and the buffer.")

STEPS_PER_TURN = 10


def main(_: list[str]) -> None:
    tf_keras.utils.set_random_seed(SEED.value)
    env = dqn.load_cartpole(SEED.value)
    _, action_spec, time_step_spec = spec_utils.get_tensor_specs(env)
    model = dqn.Dqn(time_step_spec, action_spec, STEPS.value)
    agent, step = model.agent, model.agent.train_step_counter

    buffer = tfper.TFPrioritizedReplayBuffer(
        agent.collect_data_spec, 1, 100_000, windows="transitions", beta=model.beta
    )
    # It saves the agent and the buffer after each round, and restores both here.
    learner = tfper.PrioritizedLearner(
        ROOT.value, step, agent, buffer, BATCH_SIZE.value, checkpoint_interval=ROUND.value
    )
    policy = py_tf_eager_policy.PyTFEagerPolicy(agent.collect_policy, use_tf_function=True)
    observer = tfper.PyObserver(buffer)
    collector = actor.Actor(env, policy, step, STEPS_PER_TURN, observers=[observer])

    print(f"Starting at step {int(step)} with {int(buffer.num_frames())} frames", flush=True)

    while buffer.num_frames() < 1000:
        collector.run()
    # DQN that trains on may lose the task again, prioritized or not. So it stops once it has won.
    score = report.gym_score(model.act, episodes=20)
    while step < STEPS.value and score < report.BEST_SCORE:
        round_end = min(int(step) + ROUND.value, STEPS.value)
        while step < round_end:
            collector.run()
            learner.run(STEPS_PER_TURN)
        for trigger in learner.triggers:  # The last round may be shorter.
            trigger(int(step), force_trigger=True)
        frames, score = int(buffer.num_frames()), report.gym_score(model.act, episodes=20)
        print(f"Saved at step {int(step)} with {frames} frames, return {score:.0f}", flush=True)

    report.print_score(model.act)


if __name__ == "__main__":
    app.run(main)
