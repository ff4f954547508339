"""Nature's DQN and SAC in Stable-Baselines3. Its buffer is uniform, which costs it less."""

import time

import stable_baselines3 as sb3

from benchmarks import protocol
from benchmarks.free_env import ATARI, BUTTONS, JOINTS, TORQUES, FreeEnv
from benchmarks.protocol import Timer
from benchmarks.workload import ATARI_TARGET_PERIOD, NETWORK_FRAMES, NETWORK_WARM_UP, Case


def build(case: Case) -> Timer:
    """The networks, the batch sizes and the optimizers are its defaults."""
    options = {
        "buffer_size": NETWORK_FRAMES,
        "learning_starts": NETWORK_WARM_UP,
        "train_freq": 1,
        "gradient_steps": {"iteration": 1, "four_updates": 4}[case.work],
        "device": "cpu",
    }
    if case.frames == "nature":
        model = sb3.DQN(
            "CnnPolicy",
            FreeEnv(ATARI, BUTTONS),
            target_update_interval=ATARI_TARGET_PERIOD,
            exploration_initial_eps=0.1,
            exploration_final_eps=0.1,
            max_grad_norm=float("inf"),
            policy_kwargs={"optimizer_kwargs": {"fused": True}},
            **options,
        )
    else:
        fused = {"optimizer_kwargs": {"fused": True}}
        model = sb3.SAC("MlpPolicy", FreeEnv(JOINTS, TORQUES), policy_kwargs=fused, **options)
    model.learn(NETWORK_WARM_UP)

    def run(turns: int) -> float:
        start = time.perf_counter()
        model.learn(turns, reset_num_timesteps=False, log_interval=None)
        seconds = time.perf_counter() - start
        time.sleep(0.25)  # OpenMP's threads spin for 0.2 s, and would slow the next contender.
        return seconds

    return run


if __name__ == "__main__":
    protocol.serve(build)
