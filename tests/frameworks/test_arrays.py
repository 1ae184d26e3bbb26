"""PyTorch's and JAX's arrays go in and come out as they are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support.checkpoints import FIXED_WIDTH, floats, random_array, same

import bundle
from bundle.reading.reader import Reader

PLAIN = [type for type in FIXED_WIDTH if type.kind != "quantised"]
IN_TORCH = [
    type
    for type in PLAIN
    if not type.extended
    or type.name
    in ("bfloat16", "float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2fnuz")
]


def bits(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("type", IN_TORCH, ids=lambda type: type.name)
def test_every_type_of_torch(type, prefix):
    array = random_array(type, (3, 4))
    bundle.save(prefix, {"w": array})
    tensor = bundle.load(prefix, framework="torch")["w"]
    assert (tensor.dtype, bits(tensor)) == (getattr(torch, type.name), array.tobytes())
    bundle.save(prefix, {"w": tensor, "strided": tensor.T[::2]})
    assert same(bundle.load(prefix), {"w": array, "strided": array.T[::2]})


@pytest.mark.parametrize("type", PLAIN, ids=lambda type: type.name)
def test_every_type_of_jax_keeps_its_width(type, prefix):
    array = random_array(type, (3, 4))
    bundle.save(prefix, {"w": array})
    loaded = bundle.load(prefix, framework="jax")["w"]
    assert isinstance(loaded, jax.Array)
    bundle.save(prefix, {"w": loaded})
    assert same(bundle.load(prefix), {"w": array})
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_loading_makes_no_copy(framework, dtype, prefix, monkeypatch):
    bundle.save(prefix, {"w": floats(100, 30).astype(jnp.dtype(dtype))})
    read, load = {}, Reader.load
    monkeypatch.setattr(Reader, "load", lambda *a, **k: read.update(load(*a, **k)) or dict(read))
    loaded = bundle.load(prefix, framework=framework)["w"]
    address = loaded.data_ptr() if framework == "torch" else loaded.unsafe_buffer_pointer()
    assert address == read["w"].ctypes.data


def test_tensors_as_a_training_loop_has_them(prefix):
    weight = torch.nn.Parameter(torch.arange(6.0).reshape(2, 3))
    z = torch.tensor([1 + 2j])
    bundle.save(
        prefix, {"w": weight, "y": weight * 2, "wide": weight[0].expand(2, 3), "z": z.conj()}
    )
    loaded = {name: array.tolist() for name, array in bundle.load(prefix).items()}
    assert loaded == {
        "w": [[0, 1, 2], [3, 4, 5]],
        "wide": [[0, 1, 2], [0, 1, 2]],
        "y": [[0, 2, 4], [6, 8, 10]],
        "z": [1 - 2j],
    }


def test_what_a_framework_has_no_type_for(prefix):
    bundle.save(prefix, {"text": "hello", "small": np.zeros(2, jnp.int4)})
    assert bundle.load(prefix, "text", framework="torch")["text"] == b"hello"
    with pytest.raises(bundle.UnsupportedError, match=r"int4.*small"):
        bundle.load(prefix, framework="torch")
