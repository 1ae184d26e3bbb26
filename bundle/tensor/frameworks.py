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


def is_in_use(framework: str) -> bool:
    """Whether the program has imported a framework."""
    return sys.modules.get(framework) is not None


def is_torch(value: object) -> bool:
    """Whether a value is a PyTorch tensor."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_jax(value: object) -> bool:
    """Whether a value is a JAX array."""
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def is_jax_shape(value: object) -> bool:
    """Whether a value stands for a JAX array and has no values, as `jax.eval_shape` gives."""
    return isinstance(value, getattr(sys.modules.get("jax"), "ShapeDtypeStruct", ()))


def is_jax_key(value: Any) -> bool:
    """Whether a value is, or stands for, an array of JAX's typed random keys."""
    if not (is_jax(value) or is_jax_shape(value)):
        return False
    types = sys.modules["jax"].dtypes
    return bool(types.issubdtype(value.dtype, types.prng_key))


def key_data(keys: Any) -> Any:
    """The integers in typed random keys; for keys without values, their type and shape."""
    import jax

    if is_jax_shape(keys):
        return jax.eval_shape(jax.random.key_data, keys)
    return jax.random.key_data(keys)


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


def like_torch(name: str, array: NDArray[Any], template: Any) -> Any:
    """An array as a tensor on the template's device, or as a parameter if that is one."""
    import torch

    tensor = _to_torch(name, array, None if template.is_meta else template.device)
    if isinstance(template, torch.nn.Parameter):
        return torch.nn.Parameter(tensor, template.requires_grad)
    return tensor.requires_grad_(template.requires_grad)


def like_jax(array: NDArray[Any], template: Any) -> Any:
    """An array on the template's devices, or as random keys of the template's kind."""
    import jax

    result: Any = array
    if is_jax_key(template):
        kinds = []
        # Only a key can be asked for its kind, and the template may have no values.
        jax.eval_shape(lambda keys: kinds.append(jax.random.key_impl(keys)), template)
        result = jax.random.wrap_key_data(array, impl=kinds[0])
    if is_jax_shape(template) or template.committed:
        return _to_jax(result, template.sharding)
    # JAX is free to move such an array to where it is needed, and must stay so.
    with jax.default_device(next(iter(template.sharding.device_set))):
        return _to_jax(result, None)


def memory_of(value: Any) -> NDArray[Any] | None:
    """A numpy array in the memory of any framework's array, if that lies whole on the host."""
    if is_torch(value):
        is_plain = value.is_cpu and not value.is_conj() and not value.is_neg()
        return from_torch(value) if is_plain else None
    if is_jax(value) and [device.platform for device in value.devices()] != ["cpu"]:
        return None
    return np.asarray(value)


def fill_torch(name: str, tensor: Any, array: NDArray[Any] | None) -> None:
    """Put an array into a tensor. None says that its memory has been filled already."""
    import torch

    with torch.inference_mode() if tensor.is_inference() else torch.no_grad():
        if array is not None:
            tensor.copy_(_to_torch(name, array, None))
        elif not tensor.is_inference():
            # Or autograd would use the new values for the gradient of an earlier computation.
            torch.autograd.graph.increment_version(tensor)


def copy_from_device(name: str, value: Any, out: NDArray[Any]) -> None:
    """Copy a PyTorch tensor or a JAX array, with no other copy of the whole on the host."""
    if is_torch(value):
        _to_torch(name, out, None).copy_(value.detach())
        return
    if not value.is_fully_addressable:
        raise ValueError(f"tensor {name!r} lies partly on other hosts: gather it first")
    for shard in value.addressable_shards:
        if shard.replica_id == 0:
            out[shard.index] = np.asarray(shard.data)
