"""Files are judged by their content, and errors give the true cause."""

import gzip
import shutil
import tarfile

import pytest
from support.checkpoints import (
    FIXTURES,
    MODELS,
    data_of,
    flip_tensor,
    index_of,
    kinds,
    layers,
    same,
)

import bundle


@pytest.mark.parametrize("format", ["zip", "tar", "gztar", "xztar"])
@pytest.mark.parametrize("name", ["4", "model.zip", "model.tar.gz"])
def test_an_archive_opens_whatever_it_is_called(tmp_path, format, name):
    shutil.move(shutil.make_archive(tmp_path / "a", format, FIXTURES, "sliced"), tmp_path / name)
    with bundle.open(tmp_path / name) as checkpoint:
        assert bundle.load(checkpoint.prefix)["step"] == 3


def test_one_compressed_file(tmp_path):
    (tmp_path / "frozen.pb.gz").write_bytes(gzip.compress((MODELS / "frozen.pb").read_bytes()))
    assert list(bundle.load(tmp_path / "frozen.pb.gz")) == ["net/kernel"]


def test_an_orbax_folder(tmp_path):
    (tmp_path / "100/default").mkdir(parents=True)
    (tmp_path / "100/_CHECKPOINT_METADATA").write_text("{}")
    (tmp_path / "200").mkdir()
    for path in (tmp_path, tmp_path / "100"):
        with pytest.raises(bundle.CheckpointNotFoundError, match="Orbax"):
            bundle.open(path)


@pytest.mark.parametrize(
    "name", ["ckpt.index.tempstate42", "ckpt.index (1)", "ckpt.index.txt", "x"]
)
@pytest.mark.parametrize("update_state", [False, True])
def test_a_renamed_index_is_named(prefix, name, update_state):
    bundle.save(prefix, layers(), update_state=update_state)
    index_of(prefix).rename(prefix.with_name(name))
    for path in (prefix, prefix.parent):
        (problem,) = bundle.verify(path).problems
        assert repr(name) in problem.message
        assert "again" not in problem.message
    with pytest.raises(bundle.CheckpointNotFoundError, match="the index of a checkpoint"):
        bundle.open(prefix.with_name(name))


def test_a_saved_models_renamed_index_is_named(copy_of):
    variables = copy_of("saved_model") / "variables"
    (variables / "variables.index").rename(variables / "variables.index.txt")
    assert "'variables.index.txt'" in bundle.verify(variables.parent).problems[0].message


def test_renamed_data_is_known_by_its_size(prefix):
    bundle.save(prefix, layers())
    data_of(prefix).rename(prefix.with_name("download"))
    assert "'download'" in bundle.verify(prefix).problems[0].message


@pytest.mark.parametrize(
    "text", [b"404: Not Found", b'{"error":"Invalid token"}', b"Please sign in"]
)
def test_an_error_text_is_a_failed_download(prefix, text):
    bundle.save(prefix, {"a": 1, **layers()})
    data_of(prefix).write_bytes(text)
    assert kinds(prefix) == ["error-text"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda prefix: flip_tensor(prefix, "t0001"),
        lambda prefix: index_of(prefix).write_bytes(b"\0"),
        lambda prefix: index_of(prefix).unlink(),
    ],
)
def test_an_older_checkpoint_is_mentioned(tmp_path, damage):
    for step in (9, 10, 11):
        bundle.save(tmp_path / f"ckpt-{step}", layers(), update_state=True)
    damage(tmp_path / "ckpt-11")
    assert "ckpt-10" in bundle.verify(tmp_path).problems[0].message
    with pytest.raises(bundle.BundleError, match=r"older checkpoint.*ckpt-10"):
        bundle.load(tmp_path)


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_whole_members_of_a_cut_tar_are_rescued(tmp_path, prefix, mode):
    tensors = layers(3, 50_000)
    bundle.save(prefix, tensors, max_shard_size=200_000)
    with tarfile.open(path := tmp_path / "cut.tar", mode) as archive:
        for file in (index_of(prefix), *(data_of(prefix, n, 3) for n in range(3))):
            archive.add(file, file.name)
    path.write_bytes(path.read_bytes()[:-100_000])
    assert kinds(path) == ["bad-archive"]
    with pytest.warns(UserWarning, match="skipped"):
        bundle.convert(path, tmp_path / "rescued", skip_damaged=True)
    del tensors["t0002"]
    assert same(bundle.load(tmp_path / "rescued"), tensors)


@pytest.mark.parametrize(
    ("folder", "name", "meant"),
    [
        ("sliced", "grid/part_0:0", "'grid'"),
        ("keras", "dense_1/kernel/read", "'layer_with_weights-1/kernel/"),
    ],
)
def test_an_unknown_name_suggests_its_tensor(folder, name, meant):
    with pytest.raises(KeyError, match=f"Did you mean {meant}"):
        bundle.open(FIXTURES / folder)[name]
