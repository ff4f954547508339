"""Prints the curve of Stable-Baselines3's SAC, as a peer of `sac_mujoco.py --nopriorities`.

.venvs/sb3/bin/python -m benchmarks.sac_sb3 [--env HalfCheetah-v5] [--seed 0] > curve.csv
"""

import argparse
import time

import stable_baselines3 as sb3
from stable_baselines3.common import env_util, evaluation

STEPS = 100_000
ROUND = 10_000
EPISODES = 10
FINAL_EPISODES = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="HalfCheetah-v5")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()

    model = sb3.SAC(
        "MlpPolicy",
        flags.env,
        learning_starts=10_000,
        policy_kwargs={"optimizer_kwargs": {"fused": True}},
        seed=flags.seed,
        device="cpu",
    )
    print("step,training_seconds,total_seconds,episodes,mean_return")
    training_seconds = 0.0
    first_start = time.perf_counter()
    for step in range(ROUND, STEPS + 1, ROUND):
        start = time.perf_counter()
        model.learn(ROUND, reset_num_timesteps=False, log_interval=None)
        training_seconds += time.perf_counter() - start

        episodes = FINAL_EPISODES if step == STEPS else EPISODES
        test_env = env_util.make_vec_env(flags.env, seed=flags.seed + step)
        mean_return, _ = evaluation.evaluate_policy(model, test_env, episodes)
        total_seconds = time.perf_counter() - first_start
        row = step, training_seconds, total_seconds, episodes, mean_return
        print(*[round(value, 1) for value in row], sep=",", flush=True)


if __name__ == "__main__":
    main()
