from tests.support.buffers import add, by_item, numbers


def test_period_counts_from_the_first_frame_across_a_wrap():
    assert by_item(add(numbers(8, period=3), [1] * 12), num_steps=3).keys() == {6, 9}
