"""A short, seeded run of the fuzzer, and what longer runs have found."""

import fuzz
import pytest
from support.checkpoints import WINDOWS, kinds

import bundle


@pytest.mark.parametrize("first", range(0, 1000, 250))
def test_seeds(first):
    # The parsers are the same on every system, and files are slow under Wine.
    for seed in range(first, first + (10 if WINDOWS else 150)):
        fuzz.run_seed(seed)


@pytest.mark.parametrize("target", fuzz.targets())
def test_each_target_starts_from_sound_files(target, tmp_path):
    samples, _, place = fuzz.targets()[target]
    for number, sample in enumerate(samples):
        (scratch := tmp_path / str(number)).mkdir()
        report = bundle.verify(place(sample, scratch))
        assert (report.problems, report.num_tensors > 0) == ([], True)


@pytest.mark.parametrize(
    ("descr", "shape"), [("[]", "[2, 1]"), ("[{}]", "[2, 1]"), ('"<f4"', "[2, true]")]
)
def test_an_npy_header_that_numpy_does_not_check(tmp_path, descr, shape):
    header = f'{{"descr": {descr}, "fortran_order": false, "shape": {shape}}}'
    assert kinds(fuzz.as_npy_header(header.encode(), tmp_path)) == ["bad-archive"]
