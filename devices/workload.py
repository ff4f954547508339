"""The settings that tfper and all its peers are timed and compiled with."""

ENVIRONMENTS, ALPHA, BETA = 8, 0.6, 0.4
