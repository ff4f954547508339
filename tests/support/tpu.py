"""A real `TPUStrategy` without a TPU, a resolver or libtpu. Its variables lie on logical CPUs.

It cannot run, but it traces, and TensorFlow's own bridge can split a trace between host and chip.
"""

import re
import types

import numpy as np
import tensorflow as tf

CORES = 2
_PREFIX = "/job:localhost/replica:0/task:0/device:"
HAS_BRIDGE = tf.__version__.startswith("2.22.")


def strategy():
    chips = [types.SimpleNamespace(name=f"{_PREFIX}TPU:{i}") for i in range(CORES)]
    system = types.SimpleNamespace(
        devices=chips, num_cores=CORES, num_hosts=1, num_of_cores_per_host=CORES
    )
    made = tf.distribute.TPUStrategy(types.SimpleNamespace(get_tpu_system_metadata=lambda: system))
    made.extended._tpu_devices = np.array([[f"{_PREFIX}CPU:{i}"] for i in range(CORES)], object)
    return made


def ops_in(trace):
    graph = trace.graph.as_graph_def()
    inner = [node for function in graph.library.function for node in function.node_def]
    return {node.op for node in [*graph.node, *inner]}


def bridged(trace):
    """Returns the trace's MLIR once the bridge has formed the chips' programs."""
    names = ["CPU:0", "TPU_SYSTEM:0", *(f"TPU:{i}" for i in range(CORES))]
    devices = ", ".join(f'"{_PREFIX}{name}"' for name in names)
    module = tf.mlir.experimental.convert_function(trace, pass_pipeline="")
    module = re.sub(r"(?<=module attributes \{)", f"tf.devices = [{devices}], ", module, count=1)
    module = re.sub(r"(?<=func\.func @)\w+", "main", module, count=1)
    return tf.mlir.experimental.run_pass_pipeline(module, "tf-replicated-clustering-bridge-v2")


def stays_on_the_chip(trace):
    """Whether it has a program for the chips, of which no op must be sent back to the host."""
    used = ops_in(trace)
    assert "TPUReplicateMetadata" in used
    if any("Summary" in op for op in used):
        return False
    if not HAS_BRIDGE:
        return True
    text = bridged(trace)
    assert "tf_device.cluster_func" in text
    return "tf_device.launch" not in text  # That holds ops for the host, before, during or after.
