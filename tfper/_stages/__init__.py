"""Runs a step as a list of stages, each under XLA or on TensorFlow's own kernels."""
