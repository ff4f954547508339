"""Prints what a fixed history draws under one of TensorFlow's global modes, as JSON.

python -m tests.support.modes default|numpy|v1
"""

import json
import sys

import numpy as np
import tensorflow as tf

import tfper
from tests.support import resume

mode = sys.argv[1]
if mode == "numpy":
    tf.experimental.numpy.experimental_enable_numpy_behavior(dtype_conversion_mode="all")
if mode == "v1":
    tf.compat.v1.disable_v2_behavior()

buffer = tfper.PrioritizedReplay(resume.SPEC, 2, 7, seed=1, **resume.OPTIONS["variants"])
tree, unseeded = tfper.SumTree(9, tf.float64), tfper.PrioritizedReplay(resume.SPEC, 1, 2)


def run(results):
    if mode == "v1":
        results = session.run(results)
    return [np.float64(x).ravel()[-64:].tolist() for x in tf.nest.flatten(results) if x is not None]


if mode == "v1":
    session = tf.compat.v1.Session()
    session.run(tf.compat.v1.global_variables_initializer())
for time in range(9):
    run(buffer.add_batch(resume.frames(time), tf.constant([1.0, time])))
run(buffer.update_priorities(tf.constant([8, 9]), tf.constant([5.0, 1e30])))
run(buffer.rerank())
run(tree.update([1, 7], [1e300, 3e300]))
record = run(buffer.sample(tf.constant(6), 3)) + run(buffer.stats()) + run(tree.sample(4, (0, 1)))
print(json.dumps(record + run(tree.reduce()) + run(unseeded.can_sample())))
