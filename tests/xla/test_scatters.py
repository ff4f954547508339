import numpy as np
import pytest
import tensorflow as tf

from tfper._xla import kernels, scatters


@pytest.mark.parametrize("count", [1, 12, 16])
@pytest.mark.parametrize("combine", [None, tf.add, tf.maximum, tf.minimum])
def test_a_merged_kernel_writes_what_the_op_writes(count, combine):
    random = np.random.default_rng(count)
    array, indices = random.integers(9, size=20), random.integers(20, size=count, dtype=np.int32)
    rows = random.integers(9, size=count) if combine else 3 * indices.astype(np.int64)
    used = np.arange(count) % 3 != 1

    @tf.function(jit_compile=True, autograph=False)
    def both(*arguments):
        def scatter():
            return scatters.scatter(*arguments, combine)

        return scatter(), kernels.merged(count, scatter)

    expected = array.copy()
    for index, row in zip(indices[used], rows[used], strict=True):
        expected[index] = combine(expected[index], row) if combine else row
    for found in both(array, indices, rows, used):
        assert found.numpy().tolist() == expected.tolist()
