"""Two training loops that resume from a folder: `python training_loops.py FRAMEWORK FOLDER [STEP]`.

With a step, the process kills itself while that step is being saved. At its end it prints a digest
of all its state, made without tensorbundle.
"""

import hashlib
import os
import signal
import sys

import numpy as np

import bundle
from bundle.storage.local import LocalSink

STEPS = 12


def jax_loop():
    import flax.linen as nn
    import jax
    import jax.numpy as jnp
    import optax
    from flax.training.train_state import TrainState

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Dropout(0.3, deterministic=False)(nn.relu(nn.Dense(16)(x)))
            return nn.Dense(1, param_dtype=jnp.bfloat16)(x)

    schedule = optax.warmup_cosine_decay_schedule(0, 0.05, 3, STEPS)
    tx = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule))
    params = Net().init(jax.random.key(0), jnp.ones((1, 4)))
    train = TrainState.create(apply_fn=Net().apply, params=params, tx=tx)

    def update(train, key, x):
        def loss_of(params):
            return jnp.mean((train.apply_fn(params, x, rngs={"dropout": key}) - x[:, :1]) ** 2)

        loss, gradients = jax.value_and_grad(loss_of)(train.params)
        return train.apply_gradients(grads=gradients), jax.random.split(key)[0], loss

    # Donation frees the arrays that are being saved, so a save that did not copy would fail.
    update = jax.jit(update, donate_argnums=0)
    state = {"train": train, "key": jax.random.key(1), "data": np.random.default_rng(2)}

    def advance():
        x = state["data"].normal(size=(8, 4)).astype("f4")
        state["train"], state["key"], loss = update(state["train"], state["key"], x)
        return loss

    def values():
        return [*jax.tree.leaves(state["train"]), jax.random.key_data(state["key"])]

    return state.copy, state.update, advance, values


def torch_loop():
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    parts, data = {"model": model, "adam": optimizer, "lr": schedule}, np.random.default_rng(2)

    def get():
        state = {name: part.state_dict() for name, part in parts.items()}
        return {**state, "rng": torch.get_rng_state(), "data": data.bit_generator.state}

    def put(state):
        for name, part in parts.items():
            part.load_state_dict(state[name])
        torch.set_rng_state(state["rng"])
        data.bit_generator.state = state["data"]

    def advance():
        x = torch.from_numpy(data.normal(size=(8, 4)).astype("f4"))
        optimizer.zero_grad()
        (loss := (model(x) - x[:, :1]).square().mean()).backward()
        optimizer.step()
        schedule.step()
        return loss

    def values():
        moments = (value for state in optimizer.state.values() for value in state.values())
        return [*model.state_dict().values(), *moments, torch.get_rng_state()]

    return get, put, advance, values


def die_while_saving(step):
    finish = LocalSink.finish

    def finish_or_die(sink, durable):
        if f"ckpt-{step}.staging" in sink._file.name:
            os.kill(os.getpid(), signal.SIGKILL)
        finish(sink, durable)

    LocalSink.finish = finish_or_die


def main(framework, folder, fatal_step=None):
    get, put, advance, values = {"jax": jax_loop, "torch": torch_loop}[framework]()
    die_while_saving(fatal_step)
    with bundle.Manager(folder, keep=2, best=("loss", "min")) as manager:
        start = 0
        if manager.steps:
            start, state = manager.restore(like=get())
            put(state)
        for step in range(start + 1, STEPS + 1):
            loss = advance()
            manager.save(step, get(), {"loss": loss}, background=True)
    digest = hashlib.sha256(b"".join(np.asarray(value).tobytes() for value in values()))
    print(start, digest.hexdigest(), manager.steps)


if __name__ == "__main__":
    main(*sys.argv[1:])
