from dataclasses import replace

import pytest

from leadout.training.sizing import choose_size

PLENTY = 10**18


@pytest.fixture
def large(checkpoint):
    return replace(checkpoint.architecture, layers=24, hidden=2048, heads=32, head_dim=64, mlp=8192)


def test_the_drafter_grows_with_the_data_and_with_the_arithmetic(large):
    by_data = [choose_size(large, 2**power, PLENTY).width for power in range(30)]
    by_arithmetic = [choose_size(large, PLENTY, 2.0**power).width for power in range(60)]
    for widths in by_data, by_arithmetic:
        assert widths == sorted(widths)
        assert set(widths) == {128, 256, 384, 512}


def test_the_drafter_stays_small_beside_its_target(large, checkpoint):
    assert choose_size(replace(large, layers=2), PLENTY, PLENTY).width == 256
    assert choose_size(checkpoint.architecture, PLENTY, PLENTY).width == checkpoint.architecture.hidden
