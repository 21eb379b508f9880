import pytest
import torch

from edge8.calibration.resources import ahead


def test_results_come_in_order_and_few_items_are_taken_early():
    items = iter(range(100))
    with ahead(lambda item: item * item, items, 2) as results:
        assert [next(results) for _ in range(4)] == [0, 1, 4, 9]
    assert next(items) == 6


def test_a_fault_reaches_the_caller_and_torch_gets_its_threads_back():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with pytest.raises(ZeroDivisionError), ahead(lambda n: 1 / n, [1, 0, 2], 1) as results:
            list(results)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
