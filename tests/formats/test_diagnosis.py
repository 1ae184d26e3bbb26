"""Damage one chosen spot, and expect its cause, its file, its tensors and a remedy."""

import pickle
import shutil
from pathlib import Path

import pytest
from support.checkpoints import (
    LFS_POINTER,
    data_of,
    flip,
    flip_tensor,
    floats,
    index_of,
    kinds,
    layers,
    reblock,
    same,
)

import bundle

PAGE = b"\n<!DOCTYPE html>\n<html><body>" + b"Please sign in. " * 99_999
TENSORS = layers(1000)
NAMES = tuple(TENSORS)


@pytest.fixture
def prefix(prefix):
    bundle.save(prefix, TENSORS, durable=False)
    return prefix


def finding(path):
    """The one problem, after checking that `load` says the same."""
    (problem,) = bundle.verify(path).problems
    with pytest.raises(bundle.CorruptError) as caught:
        bundle.load(path)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (str(error), error.file, error.tensor) == (problem.message, problem.file, problem.tensor)
    return problem


@pytest.mark.parametrize("file_of", [index_of, data_of])
@pytest.mark.parametrize(
    ("content", "kind", "words"),
    [
        (LFS_POINTER, "lfs-pointer", ["Git LFS", "123,456 bytes", "git lfs pull"]),
        (PAGE, "web-page", ["web page", "raw link"]),
        (PAGE[:99], "web-page", ["web page"]),
        (b"", "truncated", ["0 bytes", "again"]),
        (bytes(256_000), "zero-filled", ["zeros", "again"]),
    ],
    ids=["lfs", "long page", "short page", "empty", "zeros"],
)
def test_something_else_in_place_of_a_file(prefix, file_of, content, kind, words):
    file_of(prefix).write_bytes(content)
    problem = finding(prefix)
    assert (problem.kind, problem.file) == (kind, str(file_of(prefix)))
    assert problem.tensors == (NAMES if file_of is data_of else ())
    assert all(word in problem.message for word in words)


@pytest.mark.parametrize(
    ("content", "kind"), [(LFS_POINTER, "lfs-pointer"), (PAGE[:99], "web-page")]
)
def test_something_else_in_place_of_a_v1_file(tmp_path, content, kind):
    (tmp_path / "model.ckpt").write_bytes(content)
    assert finding(tmp_path / "model.ckpt").kind == finding(tmp_path).kind == kind


def test_a_truncated_file(prefix):
    data_of(prefix).write_bytes(data_of(prefix).read_bytes()[:1000])
    problem = finding(prefix)
    assert (problem.kind, problem.tensors) == ("truncated", NAMES[3:])
    assert "1,000 bytes are present and 256,000 are needed" in problem.message
    assert same(bundle.load(prefix, NAMES[:3]), layers(3))


def test_a_zero_filled_tail(prefix):
    data_of(prefix).write_bytes(data_of(prefix).read_bytes()[:1020].ljust(256_000, b"\0"))
    problem = finding(prefix)
    assert (problem.kind, problem.tensors) == ("zero-filled", NAMES[3:])


def test_missing_and_renamed_shards(prefix):
    bundle.save(prefix, TENSORS, max_shard_size=25_600)
    data_of(prefix, 1, 10).unlink()
    data_of(prefix, 2, 10).rename(f"{data_of(prefix, 2, 10)} (1)")
    problem = finding(prefix)
    assert (problem.kind, problem.file) == ("missing-shard", str(data_of(prefix, 1, 10)))
    assert problem.tensors == NAMES[100:300]
    assert "renamed to 'ckpt.data-00002-of-00010 (1)'" in problem.message


def test_a_missing_v1_file(copy_of):
    folder = copy_of("v1_sliced")
    (folder / "ckpt-00000-of-00002").unlink()
    assert kinds(folder) == ["missing-shard"]
    assert bundle.load(folder, ["step"]) == {"step": 3}
    for action in (lambda: list(bundle.open(folder)), lambda: bundle.load(folder, ["grid"])):
        with pytest.raises(bundle.CorruptError, match="1 of 2 V1 files"):
            action()


@pytest.mark.parametrize("count", [500, 1000, 2000])
def test_the_data_file_of_another_checkpoint(prefix, tmp_path, count):
    bundle.save(tmp_path / "other", layers(count, seed=1))
    shutil.copy(data_of(tmp_path / "other"), data_of(prefix))
    (problem,) = bundle.verify(prefix).problems
    assert (problem.kind, problem.tensors) == ("foreign-data", NAMES)
    for names in (None, NAMES[:1], NAMES[-1:]):
        with pytest.raises(bundle.CorruptError, match="different checkpoint"):
            bundle.load(prefix, names)


def test_bad_tensors_are_each_named_and_the_rest_load(prefix):
    for name in ("t0001", "t0500"):
        flip_tensor(prefix, name)
    problems = bundle.verify(prefix).problems
    assert [(p.kind, p.tensors) for p in problems] == [
        ("checksum", ("t0001",)),
        ("checksum", ("t0500",)),
    ]
    assert same(bundle.load(prefix, ["t0000"]), layers(1))


def test_a_garbled_stretch_is_one_finding(prefix):
    data = data_of(prefix).read_bytes()
    data_of(prefix).write_bytes(data[:25_600] + b"\1" * 25_600 + data[51_200:])
    assert finding(prefix).tensors == NAMES[100:200]


@pytest.mark.parametrize("position", [0, 5_000_000, -1])
def test_damage_in_any_segment_of_a_large_tensor(prefix, position):
    bundle.save(prefix, {"w": floats(2_600_000)})
    flip(data_of(prefix), position)
    assert finding(prefix).kind == "checksum"


def test_a_damaged_index_block_is_never_a_shorter_list(prefix):
    reblock(index_of(prefix), per_block=100)
    flip(index_of(prefix), index_of(prefix).stat().st_size // 2)
    assert finding(prefix).kind == "bad-index"
    with bundle.open(prefix) as checkpoint:
        for listing in (list, len, lambda c: list(c.values()), lambda c: "t0520" in c):
            with pytest.raises(bundle.CorruptError, match="block"):
                listing(checkpoint)
        assert same(checkpoint["t0999"].read(), TENSORS["t0999"])


def test_converted_line_ends_in_an_index(prefix):
    index_of(prefix).write_bytes(index_of(prefix).read_bytes().replace(b"\n", b"\r\n"))
    assert "line ends" in finding(prefix).message


def test_several_causes_are_all_listed(prefix):
    bundle.save(prefix, TENSORS, max_shard_size=64_000)
    flip_tensor(prefix, "t0999")
    data_of(prefix, 0, 4).unlink()
    data_of(prefix, 1, 4).write_bytes(LFS_POINTER)
    data_of(prefix, 2, 4).write_bytes(data_of(prefix, 2, 4).read_bytes()[:-1])
    assert kinds(prefix) == ["missing-shard", "lfs-pointer", "truncated", "checksum"]


def test_leftovers_are_only_warnings(prefix):
    left = ["ckpt.data-00000-of-00002", "ckpt.index.tempstate12", "ckpt_temp"]
    for name in [*left, "ckpt2.data-00000-of-00002"]:
        (prefix.parent / name).touch()
    (prefix.parent / "checkpoint").write_text('model_checkpoint_path: "gone"')
    report = bundle.verify(prefix)
    assert report.ok
    assert [Path(warning.file).name for warning in report.warnings] == [*left, "checkpoint"]


def test_a_bad_byte_among_a_tensors_own_zeros(prefix):
    bundle.save(prefix, {"w": floats(1000), "bias": floats(1000) * 0})
    flip(data_of(prefix), 5003)
    assert finding(prefix).kind == "checksum"


def test_pointers_for_all_shards_are_one_finding(prefix):
    bundle.save(prefix, TENSORS, max_shard_size=64_000)
    for shard in range(4):
        data_of(prefix, shard, 4).write_bytes(LFS_POINTER)
    assert finding(prefix).tensors == NAMES
