"""Names that suggest one thing and are another: copies, shards and archives."""

import json
import shutil

import numpy as np
import pytest
from support.checkpoints import FIXTURES, flip_tensor, floats, same

import bundle
from bundle import compat


@pytest.mark.parametrize("copy", ["model-1000 (1)", "model-1000(2)", "model-1000 copy 2", "old-7"])
def test_a_renamed_index_is_not_offered_as_an_older_checkpoint(tmp_path, copy):
    bundle.save(tmp_path / "model-1000", {"w": floats(9)}, update_state=True)
    (tmp_path / "model-1000.index").rename(tmp_path / f"{copy}.index")
    with pytest.raises(bundle.CheckpointNotFoundError, match="an index is here") as caught:
        bundle.open(tmp_path)
    assert "older" not in str(caught.value)


def test_a_whole_copy_of_the_newest_is_not_older_either(tmp_path):
    for name in ("model-900", "model-1000 (1)", "model-1100 (1)", "model-1000"):
        bundle.save(tmp_path / name, {"w": floats(9)}, update_state=True)
    flip_tensor(tmp_path / "model-1000", "w")
    with pytest.raises(bundle.CorruptError, match=r"older checkpoint is here: .*model-900'"):
        bundle.load(tmp_path)


def sharded(folder, value):
    homes = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate("ab", 1)}
    for name, file in homes.items():
        bundle.save(folder / file, {name: np.float32(value)}, format="safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


@pytest.mark.parametrize("pattern", ["model*", "*.safetensors"])
def test_a_glob_over_sharded_safetensors_is_one_checkpoint(tmp_path, pattern):
    one, three = (sorted(sharded(tmp_path / f"st{n}", n).glob(pattern)) for n in (1, 3))
    bundle.average([*one, *three], tmp_path / "mean")
    assert bundle.load(tmp_path / "mean") == {"a": 2, "b": 2}
    assert bundle.merge(one, tmp_path / "all") == [
        str(tmp_path / "st1/model.safetensors.index.json")
    ]
    assert bundle.load(tmp_path / "all") == {"a": 1, "b": 1}


def test_one_shard_by_itself_is_meant(tmp_path):
    firsts = [next(sharded(tmp_path / f"st{n}", n).glob("model-00001-*")) for n in (1, 3)]
    bundle.average(firsts, tmp_path / "mean")
    assert bundle.load(tmp_path / "mean") == {"a": 2}


@pytest.mark.parametrize("format", ["zip", "gztar"])
def test_a_path_into_an_archive_whose_name_has_no_ending(tmp_path, format):
    archive = shutil.make_archive(tmp_path / "a", format, FIXTURES, "training")
    run = shutil.move(archive, tmp_path / "noext") / "training"
    with bundle.open(run / "ckpt-2") as checkpoint:
        assert same(bundle.load(checkpoint.prefix), bundle.load(FIXTURES / "training/ckpt-2"))
    assert compat.latest_checkpoint(run) == bundle.open(run).prefix
    assert compat.checkpoint_exists(run / "ckpt-3")
    with pytest.raises(bundle.CheckpointNotFoundError, match="ckpt-2"):
        bundle.open(run / "ckpt-9")
    with pytest.raises(bundle.UnsupportedError, match="not written"):
        bundle.save(run / "ckpt-9", {"w": 1})
