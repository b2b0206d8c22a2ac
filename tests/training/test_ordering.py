import numpy as np
import pytest

from detsan.training.data.batching import BatchOrder, BatchSampler

ROWS = np.arange(100, 123)


@pytest.mark.parametrize("ranks", [1, 2, 5, 30])
def test_all_ranks_get_equally_many_batches_and_every_row_is_used(ranks):
    order = BatchOrder(ROWS, 2, seed=0, is_wide=ROWS % 3 == 0)
    by_rank = [order.batches(0, rank, ranks) for rank in range(ranks)]
    assert {len(batches) for batches in by_rank} == {order.batches_per_rank(ranks)}
    assert {row for batches in by_rank for keys in batches for row in keys} == set(ROWS)


def test_wide_and_tall_images_share_at_most_one_batch():
    batches = BatchOrder(ROWS, 4, seed=0, is_wide=ROWS % 3 == 0).batches(0, 0, 1)
    assert sum(len({row % 3 == 0 for row in keys}) > 1 for keys in batches) <= 1


def test_a_size_lasts_ten_batches_and_is_the_same_on_every_rank():
    order = BatchOrder(np.arange(200), 1, seed=0, longer_sides=(320, 416, 608))
    first, second = ([keys.longer_side for keys in order.batches(0, rank, 2)] for rank in (0, 1))
    assert first == second == np.repeat(first[::10], 10).tolist()
    assert set(first) == {320, 416, 608}


def test_a_resumed_epoch_skips_its_finished_batches_and_the_next_is_complete():
    order = BatchOrder(ROWS, 2, seed=0)
    sampler = BatchSampler(order, 0, 1, start=(3, 5))
    assert list(sampler) == order.batches(3, 0, 1)[5:]
    sampler.set_epoch(1)
    assert list(sampler) == order.batches(4, 0, 1) != order.batches(3, 0, 1)
