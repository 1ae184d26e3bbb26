"""A small network that really trains, with Adam and a warm-up, and saves as it goes."""

import numpy as np

import bundle


def train(folder, steps=range(0, 2001, 100), seed=0, harm=lambda step, weights: {}):
    """`harm` gives tensors that replace the true ones in the checkpoint of a step."""
    rng = np.random.default_rng(seed)
    shapes = {"hidden": (8, 32), "out": (32, 1)}
    w = {f"{name}/kernel": rng.normal(0, 0.05, shape) for name, shape in shapes.items()}
    w |= {f"{name}/bias": np.zeros(shape[1]) for name, shape in shapes.items()}
    m, v = ({name: np.zeros_like(array) for name, array in w.items()} for _ in "mv")
    for step in range(max(steps) + 1):
        if step in steps:
            slots = {f"{n}/Adam": m[n] for n in w} | {f"{n}/Adam_1": v[n] for n in w}
            state = {name: np.float32(array) for name, array in (w | slots).items()}
            state |= {"global_step": step, "best_loss": 1 / step if step else np.inf}
            bundle.save(
                folder / f"ckpt-{step}", state | harm(step, state), durable=False, update_state=True
            )
        x = rng.normal(size=(16, 8))
        hidden = np.tanh(x @ w["hidden/kernel"] + w["hidden/bias"])
        error = hidden @ w["out/kernel"] + w["out/bias"] - np.sin(x[:, :1] * 2) - x[:, 1:2] ** 2
        back = error @ w["out/kernel"].T * (1 - hidden**2)
        gradients = x.T @ back, hidden.T @ error, back.sum(0), error.sum(0)
        for name, gradient in zip(w, gradients, strict=True):
            m[name] += 0.1 * (gradient - m[name])
            v[name] += 0.01 * (gradient**2 - v[name])
            w[name] -= 3e-3 * min(step / 300, 1) * m[name] / (np.sqrt(v[name]) + 1e-8)
    return folder


def explode(step, state):
    """One layer grows fourfold with every checkpoint from step 1300, and is NaN from 1900."""
    factor = np.nan if step >= 1900 else 4 ** max((step - 1200) // 100, 0)
    return {"out/kernel": state["out/kernel"] * np.float32(factor)}
