"""Checkpoints and tensors in other processes."""

import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor
from operator import getitem

import pytest
from support.checkpoints import FIXTURES, MODELS, layers, same

import bundle


def test_a_spawned_worker_reads_a_tensor(monkeypatch, tmp_path):
    monkeypatch.chdir(FIXTURES)
    grid = bundle.open("sliced")["grid"]
    monkeypatch.chdir(tmp_path)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert same(pool.submit(getitem, grid, [5, 0]).result(), grid[[5, 0]])


@pytest.mark.parametrize(
    "path", ["../v1_sliced", "saved_model", "frozen.pb", "keras3.keras", "expected.npz"]
)
@pytest.mark.parametrize("options", [{"weights": True}, {"constants": True}])
def test_the_copy_has_the_same_choice_of_tensors(path, options):
    with bundle.open(MODELS / path, **options) as checkpoint:
        copy, tensors = pickle.loads(pickle.dumps((checkpoint, list(checkpoint.values()))))
    expected = bundle.load(MODELS / path, **options)
    assert list(copy) == list(expected)
    assert same({tensor.name: tensor.read() for tensor in tensors}, expected)


def test_archives_and_urls(tmp_path, web, s3):
    bundle.save(tmp_path / "run/ckpt", layers())
    bundle.save(f"{s3[0]}/ckpt", layers(), **s3[1])
    archive = shutil.make_archive(str(tmp_path / "run"), "zip", tmp_path / "run")
    for path, options in (archive, {}), (f"{web.url}/run/ckpt", {}), s3:
        assert same(dict(pickle.loads(pickle.dumps(bundle.open(path, **options)))), layers())


def test_the_copy_is_of_the_same_version_or_fails(tmp_path):
    bundle.save(tmp_path / "run/ckpt", layers())
    with bundle.open(tmp_path / "run") as checkpoint:
        pickled = pickle.dumps(checkpoint["t0000"])
    bundle.save(tmp_path / "run/ckpt", layers(seed=1))
    with pytest.raises(bundle.CheckpointReplacedError):
        pickle.loads(pickled)
    shutil.rmtree(tmp_path / "run")
    with pytest.raises(bundle.CheckpointReplacedError):
        pickle.loads(pickled)
