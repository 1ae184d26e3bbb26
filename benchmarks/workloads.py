"""The tensors that the benchmark moves."""

import numpy as np


def _floats(shapes):
    rng = np.random.default_rng(0)
    return {name: rng.random(shape, np.float32) for name, shape in shapes.items()}


def _gpt2_shapes():
    shapes = {"wte": (50257, 768), "wpe": (1024, 768), "ln_f/g": (768,), "ln_f/b": (768,)}
    layers = {
        "attn/c_attn": (768, 2304),
        "attn/c_proj": (768, 768),
        "mlp/c_fc": (768, 3072),
        "mlp/c_proj": (3072, 768),
    }
    for block in range(12):
        for name, shape in layers.items():
            shapes |= {f"h{block}/{name}/w": shape, f"h{block}/{name}/b": shape[1:]}
        shapes |= {f"h{block}/ln_{n}/{part}": (768,) for n in (1, 2) for part in "gb"}
    return shapes


def gpt2(copies=1):
    return _floats({f"model{c}/{n}": s for c in range(copies) for n, s in _gpt2_shapes().items()})


def gpt2_x10():
    return gpt2(10)


def huge(rows=162_000):
    return _floats({"embedding": (rows, 768)})


def huge_x10():
    return huge(1_620_000)


def small(count=100_000):
    return _floats({f"layer_{n // 10}/weight_{n % 10}": (8, 8) for n in range(count)})


def small_x10():
    return small(1_000_000)


def strings():
    return {"vocabulary": np.array([b"token%d" % n for n in range(1_000_000)], object)}


def v1():
    return _floats({f"layer{n}/kernel": (2500, 1000) for n in range(20)})


def gpt2_later(step=1):
    """Every value has changed."""
    return {name: array + np.float32(step / 1000) for name, array in gpt2().items()}


def gpt2_latest():
    return gpt2_later(2)


def narrow():
    return _floats({"embedding": (2_000_000, 64)})
