"""One suite for every kind of storage."""

import os
import pickle
import shutil
import tarfile
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.checkpoints import FIXTURES, WINDOWS, data_of, flip_tensor, floats, layers, same

import bundle
from bundle.storage.paths import resolve

WRITABLE = ["local", "memory", "s3", "gcs"]
READ_ONLY = [
    "web",
    "web without ranges",
    "web without HEAD",
    "zip",
    "stored zip",
    "tar",
    "tar.gz",
    "zip on the web",
]
TENSORS = {**layers(4, 300_000), "text": np.array([b"a", b""], object), "none": np.zeros(0)}


@pytest.fixture
def place(request, tmp_path):
    """A new folder, and the options that reach it."""
    if request.param in ("s3", "gcs"):
        return request.getfixturevalue(request.param)
    return str(
        tmp_path / "place"
    ) if request.param == "local" else f"memory://{uuid.uuid4().hex}", {}


@pytest.fixture
def publish(request, tmp_path):
    """Puts the files of a folder into some storage, and gives the folder's path and options."""
    kind = request.param

    def publish(source):
        folder = shutil.copytree(source, tmp_path / "site/my model")
        files = {
            path: path.relative_to(folder.parent).as_posix()
            for path in folder.rglob("*")
            if path.is_file()
        }
        if kind in ("s3", "gcs"):
            url, options = request.getfixturevalue(kind)
            fs = resolve(url + "/", options["storage_options"])[0].fs
            for path, name in files.items():
                fs.pipe_file(f"{url}/{name}", path.read_bytes())
            return f"{url}/my model", options
        path = folder
        if "zip" in kind:
            method = zipfile.ZIP_DEFLATED if kind == "zip" else zipfile.ZIP_STORED
            with zipfile.ZipFile(tmp_path / "m.zip", "w", method) as archive:
                for file, name in files.items():
                    archive.write(file, name)
            path = tmp_path / "m.zip/my model"
        elif "tar" in kind:
            with tarfile.open(tmp_path / f"m.{kind}", "w:" + kind[4:]) as archive:
                archive.add(folder, "./my model")
            path = tmp_path / f"m.{kind}/my model"
        if "web" not in kind:
            return str(path), {}
        web = request.getfixturevalue("web")
        web.ranges, web.head = "ranges" not in kind, "HEAD" not in kind
        return f"{web.url}/{path.relative_to(tmp_path).as_posix()}", {}

    return publish


everywhere = pytest.mark.parametrize("publish", ["local", "s3", "gcs", *READ_ONLY], indirect=True)
writable = pytest.mark.parametrize("place", WRITABLE, indirect=True)


@everywhere
def test_folders_and_ranges(publish):
    path, options = publish(FIXTURES / "saved_model")
    folder = pickle.loads(pickle.dumps(resolve(path + "/", options.get("storage_options"))[0]))
    data, file = (
        (FIXTURES / "saved_model/saved_model.pb").read_bytes(),
        folder.open("saved_model.pb"),
    )
    assert (file.size, file.changed(), file.read(5, 0)) == (len(data), False, b"")
    assert [file.read(at, 9) for at in (9000, 0, len(data) - 9)] == [
        data[9000:9009],
        data[:9],
        data[-9:],
    ]
    assert (folder.kind("nothing"), folder.child("assets").kind("words.txt")) == (None, "file")
    assert folder.child("assets").split()[0].path == folder.path
    assert folder.child("assets").list() == (
        {} if path.startswith("http") and "zip" not in path else {"words.txt": "file"}
    )
    with pytest.raises(FileNotFoundError):
        folder.open("nothing")


@everywhere
@pytest.mark.parametrize(
    ("fixture", "ending"),
    [("training", ""), ("saved_model", ""), ("v1_sliced", "/ckpt-?????-of-00002")],
)
def test_what_tensorflow_wrote(publish, fixture, ending):
    path, options = publish(FIXTURES / fixture)
    assert same(bundle.load(path + ending, **options), bundle.load(FIXTURES / fixture))
    report = bundle.verify(path + ending, **options)
    assert (report.problems, report.warnings) == ([], [])
    assert not bundle.diff(report.prefix, FIXTURES / fixture, **options)
    with pytest.raises(bundle.CheckpointNotFoundError):
        bundle.open(path + "/nothing", **options)


@everywhere
def test_threads_slices_and_damage(publish, tmp_path):
    bundle.save(tmp_path / "made/ckpt", TENSORS, max_shard_size="3MB")
    flip_tensor(tmp_path / "made/ckpt", "text")
    path, options = publish(tmp_path / "made")
    with bundle.open(path + "/ckpt", **options) as checkpoint, ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda n: same(checkpoint[n][::-7], TENSORS[n][::-7]), layers(4, 0)))
    assert [(p.kind, p.tensor) for p in bundle.verify(path + "/ckpt", **options).problems] == [
        ("checksum", "text")
    ]


@writable
def test_saves_and_overwrites_leave_only_the_usual_files(place):
    path, options = place
    folder, _ = resolve(path + "/", options.get("storage_options"))
    for size, count in (None, 1), (None, 1), ("3MB", 2), (None, 1):
        bundle.save(path + "/run[1]", TENSORS, max_shard_size=size, update_state=True, **options)
        assert same(bundle.load(path, **options), TENSORS)
        shards = [data_of("run[1]", id, count).name for id in range(count)]
        assert sorted(folder.list()) == ["checkpoint", *shards, "run[1].index"]
    separator = "/" if "://" in path else os.sep
    assert bundle.compat.latest_checkpoint(path, **options) == f"{path}{separator}run[1]"
    with pytest.raises(ZeroDivisionError), bundle.create(path + "/run[1]", **options) as out:
        out["w"] = floats(9)
        out["x"] = 1 / 0
    assert same(bundle.load(path, **options), TENSORS)
    assert len(folder.list()) == 3


@writable
def test_a_replaced_checkpoint_never_gives_the_new_values(place):
    path, options = place
    bundle.save(path + "/ckpt", {"w": [1, 2]}, **options)
    for verify in (True, False):
        with bundle.open(path, verify=verify, **options) as checkpoint:
            old = checkpoint["w"].read()
            bundle.save(path + "/ckpt", {"w": old + 1}, **options)
            for index in (..., 0):
                try:
                    assert same(checkpoint["w"][index], old[index])
                except bundle.CheckpointReplacedError:
                    assert "://" in path or WINDOWS


@writable
def test_the_jobs(place, tmp_path):
    path, options = place
    source = FIXTURES / "sliced"
    for name, format in ("a.npz", None), ("a.safetensors", None), ("v1", "v1"), ("a", None):
        bundle.convert(source, f"{path}/{name}", format=format, **options)
        assert not bundle.diff(source, f"{path}/{name}", **options)
    bundle.average([f"{path}/a", f"{path}/a.npz"], f"{path}/mean", **options)
    assert bundle.stats(f"{path}/mean", **options)["grid"].max == 47
    bundle.save(tmp_path / "b", {"b": 1})
    bundle.merge([f"{path}/a", tmp_path / "b"], f"{path}/both", delete_sources=True, **options)
    assert bundle.diff(source, f"{path}/both", **options) == bundle.Diff(
        added=["b"], num_compared=2
    )
    assert not bundle.compat.checkpoint_exists(f"{path}/a", **options)


@writable
def test_a_merge_onto_its_only_source_does_not_delete_the_result(place):
    path, options = place
    bundle.save(f"{path}/ckpt", {"a": 1}, **options)
    bundle.merge([path], f"{path}/ckpt", delete_sources=True, **options)
    assert bundle.load(path, **options) == {"a": 1}
