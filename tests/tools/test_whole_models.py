"""A SavedModel is more than its variables: checking and copying all of it."""

import errno
import shutil

import pytest
from support.checkpoints import FIXTURES, LFS_POINTER, MODELS, flip_tensor, kinds, names_in
from support.steps import fail_each_step

import bundle


def tree_of(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def model(copy_of):
    return copy_of("models/saved_model")


@pytest.mark.parametrize(
    ("file", "change", "kind"),
    [
        ("keras_metadata.pb", lambda data: data.replace(b"\n", b"\r\n"), "bad-metadata"),
        ("keras_metadata.pb", lambda data: data.replace(b'"name"', b"'name'"), "bad-metadata"),
        ("keras_metadata.pb", lambda data: LFS_POINTER, "lfs-pointer"),
        ("keras_metadata.pb", lambda data: b"", "bad-metadata"),
        ("fingerprint.pb", lambda data: data[:4], "bad-fingerprint"),
        ("saved_model.pb", lambda data: (MODELS / "frozen.pb").read_bytes(), "bare-graph"),
    ],
)
def test_verify_checks_every_file(model, file, change, kind):
    (model / file).write_bytes(change((model / file).read_bytes()))
    assert [(p.kind, p.file) for p in bundle.verify(model).problems] == [(kind, str(model / file))]
    assert bundle.load(model)


def test_a_bare_graph_under_the_name_of_a_saved_model_still_opens(tmp_path):
    shutil.copy(MODELS / "frozen.pb", tmp_path / "saved_model.pb")
    assert (kinds(tmp_path), list(bundle.load(tmp_path))) == (["bare-graph"], ["net/kernel"])


def test_new_variables_remove_the_stale_fingerprint(model):
    result = bundle.convert(model, model / "variables/variables", max_shard_size=100)
    assert ["fingerprint.pb" in note for note in result.notes] == [True]
    assert "fingerprint.pb" not in names_in(model)


def test_variables_beside_the_graph_file(model, tmp_path):
    for file in (model / "variables").iterdir():
        file.rename(model / file.name)
    report = bundle.verify(model)
    assert (report.ok, [warning.kind for warning in report.warnings]) == (True, ["flat-model"])
    bundle.convert(model, tmp_path / "mended", format="saved_model")
    assert tree_of(tmp_path / "mended") == tree_of(MODELS / "saved_model")


@pytest.mark.parametrize("source", ["saved_model", "saved_model_tf1", "models/constants_only"])
def test_a_whole_model_is_copied(source, tmp_path, s3):
    url, options = s3
    bundle.convert(FIXTURES / source, url, format="saved_model", **options)
    bundle.convert(url, tmp_path / "back", format="saved_model", **options)
    assert tree_of(tmp_path / "back") == tree_of(FIXTURES / source)


def test_a_copy_replaces_a_model_only_when_asked(model):
    with pytest.raises(FileExistsError):
        bundle.convert(FIXTURES / "saved_model_tf1", model, format="saved_model", overwrite=False)
    bundle.convert(FIXTURES / "saved_model_tf1", model, format="saved_model")
    assert tree_of(model) == tree_of(FIXTURES / "saved_model_tf1")


def test_a_damaged_model_is_not_copied(model, tmp_path):
    flip_tensor(
        model / "variables/variables", "layer_with_weights-0/bias/.ATTRIBUTES/VARIABLE_VALUE"
    )
    with pytest.raises(bundle.CorruptError, match="checksum"):
        bundle.convert(model, tmp_path / "copy", format="saved_model")
    assert names_in(tmp_path / "copy") == []


def test_the_graph_file_goes_last(tmp_path):
    def copy():
        bundle.convert(FIXTURES / "saved_model", tmp_path / "copy", format="saved_model")

    outcomes = set()
    for _ in fail_each_step(copy, OSError(errno.EIO, "I/O"), after=False):
        outcomes.add(is_there := (tmp_path / "copy/saved_model.pb").exists())
        assert not is_there or bundle.verify(tmp_path / "copy").ok
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)
    assert outcomes == {True, False}
