"""PyTorch's and JAX's arrays, to and from numpy's. Recognising one imports neither."""

import sys
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from bundle import dtypes
from bundle.errors import UnsupportedError, require

Framework = Literal["numpy", "torch", "jax"]

JAX_ALIGNMENT = 64
"""JAX takes over an array's memory, without a copy, only if it starts at a multiple of this."""


def check(framework: str) -> None:
    """Raise unless a framework is one that we know, and is installed."""
    if framework not in ("numpy", "torch", "jax"):
        raise ValueError(f"framework must be 'numpy', 'torch' or 'jax', not {framework!r}")
    require(framework, f"framework={framework!r}", framework)


def is_torch(value: object) -> bool:
    """Whether a value is a PyTorch tensor."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_jax(value: object) -> bool:
    """Whether a value is a JAX array."""
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """An array with arbitrary values, whose memory JAX can take over."""
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.empty(size + JAX_ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % JAX_ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def torch_type(tensor: Any) -> dtypes.DataType:
    """The type of a PyTorch tensor."""
    type = dtypes.BY_NAME.get(str(tensor.dtype).removeprefix("torch."))
    # PyTorch's quantised types have a scale, which a checkpoint has no place for.
    if type is None or type.kind == "quantised":
        raise TypeError(f"TensorFlow has no type {tensor.dtype}")
    return type


def from_torch(tensor: Any) -> NDArray[Any]:
    """A PyTorch tensor's values. One that is on the CPU shares its memory with the result."""
    import torch

    type = torch_type(tensor)
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if type.extended:  # numpy does not know this type, so it crosses as integers of its width.
        tensor = tensor.view(getattr(torch, f"int{8 * type.width}"))
    array: NDArray[Any] = tensor.numpy().view(type.dtype)
    return array


def convert(name: str, array: NDArray[Any], framework: str, device: Any = None) -> Any:
    """An array as a framework's own, sharing its memory if it stays on the CPU.

    Strings and variants stay as they are, since only numpy has arrays of them.
    """
    if framework == "numpy" or array.dtype == object:
        return array
    return _to_torch(name, array, device) if framework == "torch" else _to_jax(array, device)


def _to_torch(name: str, array: NDArray[Any], device: Any) -> Any:
    import torch

    type = dtypes.from_numpy(array.dtype)
    assert type
    if not type.extended:
        return torch.from_numpy(array).to(device)
    if type.kind != "float" or not hasattr(torch, type.name):
        raise UnsupportedError(f"PyTorch has no arrays of {type.name}", tensors=[name])
    return torch.from_numpy(array.view(f"i{type.width}")).view(getattr(torch, type.name)).to(device)


def _to_jax(array: NDArray[Any], device: Any) -> Any:
    import jax

    # Otherwise JAX would narrow 64-bit values without a word. The setting is this thread's only.
    with jax.enable_x64(True):
        return jax.device_put(array, device)
