import numpy as np
import pytest
import tensorflow as tf

import tfper
from devices import hlo
from tests.support.buffers import add, by_item, numbers
from tfper._xla import ops


def test_checkpoints_cross_between_the_two_kinds_of_tree(monkeypatch, tmp_path):
    source = None
    for forced, fanout in ("", 4), ("accelerator", 128), ("", 4):
        monkeypatch.setenv("TFPER_TUNE_FOR", forced)
        buffer = numbers(200)
        assert buffer._placement.owner.sampler.nodes.layout.fanout == fanout
        if source:
            tf.train.Checkpoint(buffer=buffer).read(source).assert_consumed()
        else:
            add(buffer, [1, 0, 3])
        assert by_item(buffer) == {0: 0.25, 2: 0.75}
        source = tf.train.Checkpoint(buffer=buffer).write(f"{tmp_path}/{fanout}")


def test_an_unknown_kind_is_refused(monkeypatch):
    monkeypatch.setenv("TFPER_TUNE_FOR", "gpu")
    with pytest.raises(ValueError, match="TFPER_TUNE_FOR"):
        numbers(2)


def test_a_wide_node_never_chooses_a_zero_however_its_sums_are_rounded(monkeypatch, retrace):
    """Errors far above any rounding's make sums rise at children of no mass, and fall at others."""

    def sloppy_sums(rows):
        return tf.cumsum(rows, 1) * np.float32(1 + random.uniform(-0.1, 0.1, rows.shape[1]))

    random = np.random.default_rng(0)
    monkeypatch.setenv("TFPER_TUNE_FOR", "accelerator")
    monkeypatch.setattr(ops, "running_sums", sloppy_sums)
    tree, leaves = tfper.SumTree(20_000), random.random(20_000) * (random.random(20_000) < 0.02)
    tree.update(np.arange(20_000), leaves)
    for found in tree.sample(4096, (0, 1)), tree.find(np.linspace(-1, 1.2 * leaves.sum(), 4096)):
        assert (leaves[found] > 0).all()
        assert len(set(found.numpy())) > 50


def test_launches_and_waits_are_counted():
    text = """
%body (p: s32[]) -> s32[] {
  %a = s32[] fusion(%p), kind=kLoop, calls=%fused
  ROOT %b = s32[] copy(%a)
}
%test (p: s32[]) -> pred[] {
  ROOT %c = pred[] fusion(%p), kind=kLoop, calls=%fused
}
ENTRY %main (p: s32[]) -> s32[] {
  %p = s32[] parameter(0)
  %k = s32[] while(%p), condition=%test, body=%body, backend_config={"known_trip_count":{"n":"3"}}
  ROOT %u = s32[] while(%k), condition=%test, body=%body
}
"""
    assert hlo.launches(text) == (3 * 2 + 1, 1)
