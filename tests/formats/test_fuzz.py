"""A short, seeded run of the fuzz target."""

import fuzz
import pytest


@pytest.mark.parametrize("first", range(0, 1000, 250))
def test_seeds(first):
    for seed in range(first, first + 250):
        fuzz.run_seed(seed)
