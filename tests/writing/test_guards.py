"""No write destroys, hides or changes good data without an error or a warning."""

import gc
import os
import shutil
import stat
import subprocess
import sys
import threading

import numpy as np
import pytest
from support.checkpoints import FIXTURES, floats, names_in, same

import bundle

OTHER = FIXTURES / "sliced"
TOOLS = {
    "convert": lambda path, **options: bundle.convert(OTHER, path, **options),
    "average": lambda path, **options: bundle.average([OTHER], path, **options),
    "merge": lambda path, **options: bundle.merge([OTHER], path, **options),
}
each_tool = pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork, links or permissions")


def files_under(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def crowded(copy_of, tmp_path):
    """A folder with something to lose under every name."""
    for name in ("saved_model", "saved_model_tf1", "v1_sliced", "keras"):
        copy_of(name)
    bundle.save(tmp_path / "plain.safetensors", {"w": 1}, format="safetensors")
    bundle.save(tmp_path / "nameless", {"w": 1}, format="npz")
    return tmp_path


HIDING = ["saved_model", "v1_sliced/ckpt", "plain.safetensors", "nameless", "keras"]
BREAKING = ["saved_model/variables/variables", "saved_model_tf1/variables/variables"]


@each_tool
@pytest.mark.parametrize("path", [*HIDING, *BREAKING, "saved_model/saved_model.pb"])
def test_the_tools_refuse_to_hide_or_break(crowded, tool, path):
    before = files_under(crowded)
    with pytest.raises((ValueError, FileExistsError), match=r"hide|SavedModel's variables"):
        tool(crowded / path, format="v2")
    assert files_under(crowded) == before


@pytest.mark.parametrize("path", [*HIDING, *BREAKING])
def test_save_and_create_warn(crowded, path):
    with pytest.warns(UserWarning, match="saved although") as caught:
        bundle.save(crowded / path, {"x": 1})
    assert caught[0].filename == __file__
    assert bundle.load(crowded / path) == {"x": 1}


def test_create_warns_of_a_saved_model_that_would_not_load(crowded):
    with pytest.warns(UserWarning, match="SavedModel"), bundle.create(crowded / BREAKING[0]) as out:
        out["x"] = 1


@each_tool
@pytest.mark.parametrize("format", ["npz", "safetensors", "v1"])
@pytest.mark.parametrize(
    "path", ["keras/ckpt.data-00000-of-00001", "keras/checkpoint", "v1_sliced/ckpt-00000-of-00002"]
)
def test_one_file_never_replaces_part_of_a_checkpoint(crowded, tool, format, path):
    before = files_under(crowded)
    with pytest.raises(ValueError, match="the name of something else"):
        tool(crowded / path, format=format)
    assert files_under(crowded) == before


def test_a_file_that_a_prefix_would_hide_is_not_written(crowded):
    with pytest.raises(FileExistsError, match="would hide"):
        bundle.convert(OTHER, crowded / "keras/ckpt", format="npz")


def test_a_saved_model_is_no_source_to_delete(crowded):
    with pytest.raises(ValueError, match="SavedModel"):
        bundle.merge([crowded / "saved_model"], crowded / "out", delete_sources=True)
    assert bundle.verify(crowded / "saved_model").ok


@posix_only
@each_tool
@pytest.mark.parametrize(
    ("link", "path"), [("c.index", "c"), ("c.data-00000-of-00001", "c"), ("c.npz", "c.npz")]
)
def test_a_dangling_link_is_not_replaced_unasked(tmp_path, tool, link, path):
    (tmp_path / link).symlink_to("not fetched yet")
    with pytest.raises(FileExistsError):
        tool(tmp_path / path, overwrite=False)
    assert names_in(tmp_path) == [link]
    tool(tmp_path / path)
    assert bundle.verify(tmp_path / path).ok


@posix_only
def test_save_warns_of_a_dangling_link(tmp_path):
    (tmp_path / "c.index").symlink_to("not fetched yet")
    with pytest.warns(UserWarning, match="leads nowhere"):
        bundle.save(tmp_path / "c", {"w": 1})


@posix_only
@pytest.mark.parametrize("format", ["v2", "v1", "npz"])
def test_an_overwrite_keeps_the_permissions(prefix, format):
    bundle.save(prefix, {"w": 1}, format=format)
    for file in prefix.parent.iterdir():
        file.chmod(0o640)
    bundle.save(prefix, {"w": 2}, format=format)
    assert {stat.S_IMODE(file.stat().st_mode) for file in prefix.parent.iterdir()} == {0o640}


@pytest.mark.parametrize("format", ["v2", "v1", "npz"])
@pytest.mark.parametrize("size", [20_000, 2_000_000])
def test_an_array_that_changes_during_a_save_still_matches_its_checksum(prefix, format, size):
    weights, words, done = np.zeros(size, np.float32), np.array([b""] * 5000, object), []

    def train():
        while not done:
            np.add(weights, 1, out=weights)
            words[:] = b"x" * (int(weights[0]) % 7)

    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        for _ in range(5):
            tensors = {"w": weights} if format == "npz" else {"w": weights, "words": words}
            bundle.save(prefix, tensors, format=format, durable=False)
            assert bundle.verify(prefix).ok
    finally:
        done.append(True)
        trainer.join()


FORK = """
import os, sys, numpy as np, bundle
with bundle.create(sys.argv[1]) as out:
    out["before"] = np.arange(9)
    for child in ("writes", "leaves the block"):
        if (pid := os.fork()) == 0:
            if child == "writes":
                out["child"] = np.ones(500_000)
            sys.exit()
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    bundle.save(sys.argv[1], {"rival": 1})
    out["after"] = np.arange(5)
"""


@posix_only
def test_a_forked_child_cannot_harm_its_parents_writer(prefix):
    done = subprocess.run([sys.executable, "-c", FORK, prefix], capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("1\n0\n", 0)
    assert "belongs to the process that made it" in done.stderr
    assert same(bundle.load(prefix), {"before": np.arange(9), "after": np.arange(5)})


def test_the_garbage_collector_is_never_touched(monkeypatch):
    for name in ("disable", "enable", "freeze", "set_threshold"):
        monkeypatch.setattr(gc, name, pytest.fail)
    with bundle.open(FIXTURES / "keras") as checkpoint:
        assert len(list(checkpoint.values())) == len(
            bundle.compat.list_variables(FIXTURES / "keras")
        )


MANY = """
import resource, sys, numpy as np, bundle
folder = sys.argv[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
for part in range(100):
    bundle.save(f"{folder}/parts/{part}", {f"t{part}": part}, durable=False)
bundle.merge([f"{folder}/parts/{part}" for part in range(100)], f"{folder}/all", durable=False)
for step in range(8):
    tensors = {f"t{n}": float(step) for n in range(32)}
    bundle.save(f"{folder}/run/{step}", tensors, max_shard_size=8, durable=False)
bundle.average([f"{folder}/run/{step}" for step in range(8)], f"{folder}/mean")
print(sum(bundle.load(f"{folder}/all").values()), bundle.load(f"{folder}/mean")["t31"])
"""


@posix_only
def test_many_sources_share_the_limit_on_open_files(tmp_path):
    assert (
        subprocess.check_output([sys.executable, "-c", MANY, tmp_path], text=True) == "4950 3.5\n"
    )


def test_no_integer_in_a_list_is_rounded(prefix):
    bundle.save(prefix, {"a": [np.uint64(2**60 + 1), 1], "b": [2**63 + 1, 1], "c": [2**60, 0.5]})
    loaded = {name: array.tolist() for name, array in bundle.load(prefix).items()}
    assert loaded == {"a": [2**60 + 1, 1], "b": [2**63 + 1, 1], "c": [2**60, 0.5]}
    for value in ([np.array(2**60 + 1, "u8"), 1], range(2**63 - 1, 2**63 + 1)):
        bundle.save(prefix, {"w": value})
        assert bundle.load(prefix)["w"].tolist() == list(map(int, value))
    for value in ([2**60 + 1, 0.5], [2**63 + 1, -1], [[2**60 + 1], [1j]]):
        with pytest.raises(TypeError, match="exactly"):
            bundle.save(prefix, {"w": value})


def test_a_mask_is_not_lost_inside_a_list(prefix):
    with pytest.raises(TypeError, match="masked"):
        bundle.save(prefix, {"w": [[np.ma.array([1, 2], mask=[0, 1])]]})


@pytest.mark.parametrize("shape", [(0, 4), (2, 4)])
def test_empty_slices_must_agree_in_type(prefix, shape):
    with pytest.raises(ValueError, match=r"float32.*int32"), bundle.create(prefix) as out:
        out.write_slice("w", floats(0, 2), (0, 0), shape)
        out.write_slice("w", np.zeros((0, 2), np.int32), (0, 2), shape)


@each_tool
def test_a_model_further_down_is_not_hidden_either(tmp_path, tool):
    shutil.copytree(FIXTURES / "saved_model", tmp_path / "export/1")
    shutil.move(
        shutil.make_archive(tmp_path / "a", "tar", FIXTURES, "keras"), tmp_path / "download"
    )
    for name in ("export", "download"):
        with pytest.raises((ValueError, FileExistsError), match="would hide"):
            tool(tmp_path / name)
