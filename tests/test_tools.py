"""`average`, `diff`, `stats` and trees."""

from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest
from support.checkpoints import FIXTURES, flip_tensor, floats, same

import bundle


@pytest.fixture
def saved(tmp_path):
    def save(*checkpoints):
        for number, tensors in enumerate(checkpoints):
            bundle.save(
                tmp_path / str(number), tensors, max_shard_size=1_000_003 + number, durable=False
            )
        return [tmp_path / str(number) for number in range(len(checkpoints))]

    return save


def test_average(saved, prefix):
    def step(n):
        small = {"half": np.float16(60_000), "brain": np.array(256 + 2 * n, ml_dtypes.bfloat16)}
        return {"w": floats(700, 1000, seed=n), **small, "z": n * 1j, "step": n, "words": ["a"] * n}

    bundle.average(saved(step(1), step(2), step(3)), prefix)
    mean = np.mean([step(n)["w"] for n in (1, 2, 3)], axis=0, dtype=np.float64).astype(np.float32)
    expected = {**step(2), "w": mean, "step": 3, "words": np.array([b"a"] * 3, object)}
    assert same(bundle.load(prefix), expected)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"v": 1.0}, "lacks 'w'"),
        ({"w": [1.0]}, r"'w' is float64 \[\].*\[1\]"),
        ({"w": 1}, "'w'.*int64"),
    ],
)
def test_average_names_a_mismatch_and_writes_nothing(saved, tmp_path, other, message):
    with pytest.raises(ValueError, match=message):
        bundle.average(saved({"w": 1.0}, other), tmp_path / "out/ckpt")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("damaged", [0, 1])
def test_jobs_notice_damage_at_the_very_end(saved, prefix, damaged):
    sources = saved(*[{"w": floats(2_000_000).astype("f2").repeat(2)}] * 2)
    flip_tensor(sources[damaged], "w")
    for job in (
        lambda: bundle.average(sources, prefix),
        lambda: bundle.diff(*sources),
        lambda: bundle.stats(sources[damaged]),
    ):
        with pytest.raises(bundle.CorruptError):
            job()


def test_diff_names_each_kind_of_difference(saved):
    equal = {"nan": [np.nan, np.inf, 0.0], "big": floats(600_000)}
    a = {
        **equal,
        "gone": 1,
        "shape": [1],
        "type": np.float32(1),
        "w": [1.0, 4.0, 9.0],
        "s": ["a", "b"],
    }
    b = {**equal, "new": 1, "shape": [[1]], "type": 1.0, "w": [2.0, 4.0, 12.0], "s": ["a", "c"]}
    b["nan"] = [-np.nan, np.inf, -0.0]
    found = bundle.diff(*saved(a, b))
    assert (found.added, found.removed) == (["new"], ["gone"])
    assert (found.reshaped, found.retyped) == (
        {"shape": ((1,), (1, 1))},
        {"type": ("float32", "float64")},
    )
    assert found.changed == {"s": (1, 2, None, None), "w": (2, 3, 3.0, 0.5)}


@pytest.mark.parametrize(
    ("a", "b", "options", "largest"),
    [
        (1.0, 1.1, {"atol": 0.11}, None),
        (1.0, 1.1, {"rtol": 0.1}, None),
        (1.0, 1.5, {"rtol": 0.3}, 0.5),
        (np.nan, 1.0, {"atol": 9}, np.inf),
        (1.0, np.inf, {"rtol": 9}, np.inf),
        (2**62, 2**62 + 1, {}, 1),
        (np.uint8(0), np.uint8(255), {}, 255),
        (True, False, {}, 1),
        (3 + 0j, 4j, {}, 5),
        (np.array(1, ml_dtypes.int4), np.array(-8, ml_dtypes.int4), {}, 9),
    ],
)
def test_diff_of_numbers(saved, a, b, options, largest):
    found = bundle.diff(*saved({"w": a}, {"w": b}), **options)
    assert (found.changed["w"].max_abs if found else None) == largest


def test_the_format_is_no_difference():
    assert bundle.diff(FIXTURES / "sliced", FIXTURES / "v1_sliced").equal


def test_stats_agree_with_numpy(saved):
    finite = np.random.default_rng(0).normal(1000, 3, 500_000).astype(np.float32)
    w = np.concatenate([finite, np.array([np.nan, np.nan, -np.inf], np.float32)])
    others = {"huge": [1e308, -1e308], "int": [2**62 + 1, 0], "none": np.zeros(0), "text": "a"}
    (path,) = saved({"w": w, **others})
    found = bundle.stats(path)
    s = found["w"]
    assert (s.min, s.max, s.nan, s.inf, s.zero) == (finite.min(), finite.max(), 2, 1, 0)
    assert (s.mean, s.std) == pytest.approx(
        (finite.mean(dtype="f8"), finite.std(dtype="f8")), rel=1e-9
    )
    assert s.histogram == pytest.approx(np.histogram(finite.astype("f8"), 16)[0], abs=2)
    assert (found["huge"].mean, found["huge"].std) == (0, 1e308)
    assert (found["int"].max, found["int"].zero, found["none"].min) == (2**62 + 1, 1, None)
    assert "text" not in found
    assert bundle.verify(path).ok
    assert [(p.kind, p.tensor) for p in bundle.verify(path, finite=True).problems] == [
        ("non-finite", "w")
    ]


def test_every_numeric_type_can_be_summarised_cast_and_averaged(prefix):
    assert len(bundle.stats(FIXTURES / "types")) == 32
    # The fixture's 100 is too large for this one type, which has NaN for that.
    (problem,) = bundle.verify(FIXTURES / "types", finite=True).problems
    assert problem.tensor == "float8_e4m3b11fnuz"
    bundle.average([FIXTURES / "types"] * 3, prefix)
    assert not bundle.diff(FIXTURES / "types", prefix)
    bundle.convert(FIXTURES / "types", prefix, cast="bfloat16")
    found = bundle.diff(FIXTURES / "types", prefix)
    assert (len(found.retyped), found.changed) == (10, {})


def test_a_tree_comes_back(prefix):
    pair = namedtuple("pair", "w b")(floats(2), 1)
    bundle.save_tree(
        prefix, {"layers": [pair, (2, 3)], "a/b.c": "text", "many": list(range(12))}, save_counter=4
    )
    tree = bundle.load_tree(prefix)
    assert same(tree["layers"][0].pop("w"), pair.w)
    expected = {"layers": [{"b": 1}, [2, 3]], "a/b.c": b"text", "many": list(range(12))}
    assert tree == {**expected, "save_counter": 4}
    assert bundle.verify(prefix).ok


def test_trees_that_tensorflow_could_not_follow(prefix):
    cycle = {}
    cycle["again"] = cycle
    for tree, error in (({1: 2}, TypeError), (floats(2), TypeError), (cycle, ValueError)):
        with pytest.raises(error):
            bundle.save_tree(prefix, tree)


def test_any_checkpoint_as_a_tree_loses_no_tensor(prefix):
    bundle.save(prefix, {"a/w": 1, "a/w/Adam": 2, "a/0": 3, "b/1": 4, "b/0": 5})
    assert bundle.load_tree(prefix) == {"a": {"w": 1, "w/Adam": 2, "0": 3}, "b": [5, 4]}

    def count(tree):
        return (
            1
            if isinstance(tree, np.ndarray)
            else sum(map(count, getattr(tree, "values", lambda: tree)()))
        )

    for folder in ("keras", "training", "saved_model"):
        assert count(bundle.load_tree(FIXTURES / folder)) == len(bundle.load(FIXTURES / folder)) - 1
