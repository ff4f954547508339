"""Speed, endurance and learning, measured beside peers.

`workload` says what is added and drawn, in NumPy. `frames`, `cycle` and `loops` do that work in
TensorFlow, and `jax_peers` in JAX. `speed`, `actors`, `versions` and `compare` time contenders,
which the `with_*` modules and `from_python` define and `protocol` reaches.

`priorities` and `sac_sb3` record learning curves, and `charts` draws them.
"""
