"""Plays Gymnasium's vector environments at random."""

from gymnasium.vector import AutoresetMode


def play(envs, steps):
    """Yields each step's frames. It resets by hand where the environments do not."""
    observation, _ = envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(steps):
        following, _, terminated, truncated, _ = envs.step(envs.action_space.sample())
        yield {"observation": observation, "terminated": terminated, "truncated": truncated}
        observation, ended = following, terminated | truncated
        if envs.metadata["autoreset_mode"] is AutoresetMode.DISABLED and ended.any():
            observation, _ = envs.reset(options={"reset_mask": ended})
