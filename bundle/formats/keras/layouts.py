"""What the datasets in Keras's HDF5 files are, and which of them should be there.

Keras 2   model_weights/LAYER/VARIABLE:0 and optimizer_weights/...; or LAYER/... at the root.
          The attributes `layer_names` and `weight_names` list what was to be saved, in order.
Keras 3   layers/CLASS_N/vars/0, with more groups for inner layers, and optimizer/vars/0.
          Variables have only numbers, so their names follow from the layer's class.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import count, takewhile
from typing import Any

from bundle.errors import some
from bundle.graph import architecture
from bundle.graph.architecture import Config
from bundle.graph.roles import Kind, Role
from bundle.tensor.records import decode_name

Groups = Mapping[str, Mapping[str, list[str]]]
"""The text attributes of each group, by its path. The root's path is empty."""

_ATTRIBUTE = re.compile(r"(?:layer|weight)_names[0-9]*|name|keras_version|model_config")

# The variables of Keras 3's layers in their order, by the pattern of the layer's group.
_VARIABLES = [
    (r"(?:einsum_|\w+_)?dense|(?:depthwise_)?conv\dd(?:_transpose)?", ["kernel", "bias"]),
    (r"separable_conv\dd", ["depthwise_kernel", "pointwise_kernel", "bias"]),
    (r"(?:\w+_)?cell", ["kernel", "recurrent_kernel", "bias"]),
    (r"embedding", ["embeddings"]),
    (r"batch_normalization", ["gamma", "beta", "moving_mean", "moving_variance"]),
    (r"(?:layer|group)_normalization", ["gamma", "beta"]),
    (r"normalization", ["mean", "variance", "count"]),
    (r"p_re_lu", ["alpha"]),
]
_NOT_WEIGHTS = re.compile(r"(?:^|/)_?(?:(?:compiled?_)?metrics|loss_tracker|seed_generator)/")
_METRIC_VARIABLE = re.compile(r"(?:total|count|(?:true|false)_(?:posi|nega)tives)(?:_[0-9]+)?")


def attributes_of(group: Any) -> dict[str, list[str]]:
    """The attributes of an h5py group that matter here, each as a list of texts."""
    import numpy as np

    found = {}
    for name in group.attrs:
        if isinstance(name, str) and _ATTRIBUTE.fullmatch(name):
            items = np.asarray(group.attrs[name], object).ravel().tolist()
            found[name] = [decode_name(i) if isinstance(i, bytes) else str(i) for i in items]
    return found


def interpret(
    groups: Groups, keys: list[str], config: Config | None
) -> tuple[dict[str, Role], str]:
    """The role of each dataset, and a sentence on the weights that are missing, if any are."""
    if "vars" in groups or any(key.split("/")[-2:-1] == ["vars"] for key in keys):
        roles, incomplete = _keras_3(groups, keys, config)
    else:
        roles, incomplete = _keras_2(groups, set(keys), config)
    return roles, f"weights are missing, of {some(incomplete)}" if incomplete else ""


def _listed(attributes: Mapping[str, list[str]], name: str) -> list[str] | None:
    """A list that Keras 2 may have split into `name0`, `name1` and so on."""
    if name in attributes:
        return attributes[name]
    parts = list(takewhile(attributes.__contains__, (f"{name}{n}" for n in count())))
    return [item for part in parts for item in attributes[part]] if parts else None


def _keras_2(
    groups: Groups, keys: set[str], config: Config | None
) -> tuple[dict[str, Role], list[str]]:
    root = "model_weights" if "model_weights" in groups else ""
    layers = _listed(groups[root], "layer_names")
    if layers is None:
        return {}, [architecture.name_of(config) or "the model"] if config else []
    roles, incomplete, with_weights = {}, [], count()
    for layer in [*layers, "top_level_model_weights"]:
        group = f"{root}/{layer}".removeprefix("/")
        names = _listed(groups.get(group, {}), "weight_names")
        if names is None or any(f"{group}/{name}" not in keys for name in names):
            if layer in layers or group in groups:
                incomplete.append(layer)
            names = [name for name in names or [] if f"{group}/{name}" in keys]
        # This is the route that the same variable has in a checkpoint of the same model.
        owner = (f"layer_with_weights-{next(with_weights)}",) if names and layer in layers else ()
        for name in names:
            variable = name.removesuffix(":0")
            kind: Kind = "other" if _METRIC_VARIABLE.fullmatch(variable) else "weight"
            roles[f"{group}/{name}"] = Role(
                kind, variable, None, (*owner, variable.rpartition("/")[2])
            )
    optimizer = "optimizer_weights/"
    for key in (key for key in keys if root and key.startswith(optimizer)):
        variable = key.removeprefix(optimizer).removesuffix(":0")
        roles[key] = Role("optimizer", variable, None, ("optimizer", variable))
    listed = _listed(groups.get(optimizer[:-1], {}), "weight_names") or []
    if any(optimizer + name not in keys for name in listed):
        incomplete.append("the optimizer")
    return roles, incomplete


def _snake_case(class_name: str) -> str:
    """A class's name as Keras 3 writes it in a path: `Conv2DTranspose` is `conv2d_transpose`."""
    name = re.sub(r"(.)([A-Z][a-z]+)", r"\1_\2", re.sub(r"\W+", "", class_name))
    return re.sub(r"([a-z])([A-Z])", r"\1_\2", name).lower()


def _groups_of_layers(config: Config, above: str = "") -> Iterator[tuple[str, Config]]:
    """The group in which Keras 3 saves each layer: its class, numbered from the second on."""
    seen: Counter[str] = Counter()
    for layer in architecture.sublayers(config):
        name = _snake_case(str(layer.get("class_name")).rpartition(">")[2])
        group = f"{above}layers/{name}" + (f"_{seen[name]}" if seen[name] else "")
        seen[name] += 1
        yield group, layer
        yield from _groups_of_layers(layer, f"{group}/")


def _variable_names(group: str, arguments: Config) -> list[str]:
    kind = re.sub(r"_[0-9]+$", "", group.rpartition("/")[2])
    names = next((names for pattern, names in _VARIABLES if re.fullmatch(pattern, kind)), [])
    switches = {"gamma": "scale", "beta": "center", "bias": "use_bias"}
    return [name for name in names if arguments.get(switches.get(name, ""), True)]


def _keras_3(
    groups: Groups, keys: list[str], config: Config | None
) -> tuple[dict[str, Role], list[str]]:
    layers = dict(_groups_of_layers(config or {}))
    sizes = Counter(key.rpartition("/vars/")[0] for key in keys)

    def name_of(group: str) -> str:
        if group in layers:
            return architecture.name_of(layers[group])
        saved = groups.get(f"{group}/vars", {}).get("name")
        return saved[0] if saved else group.rpartition("/")[2]

    roles = {}
    for key in keys:
        group, _, number = f"/{key}".rpartition("/vars/")
        group, parts = group[1:], group[1:].split("/")
        names = _variable_names(group, architecture.arguments_of(layers.get(group, {})))
        # Without the configuration, only a missing bias can be told from the number of variables.
        fits = sizes[group] == len(names) or (sizes[group] == len(names) - 1 and "bias" in names)
        own = names[int(number)] if fits and number in map(str, range(len(names))) else number
        owners = ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]
        route = (*(name_of(owner) for owner in owners if f"{owner}/vars" in groups), own)
        kind: Kind = "other" if _NOT_WEIGHTS.search(key) else "weight"
        is_optimizer = any(re.fullmatch(r"(?:\w+_)?optimizer", part) for part in parts)
        roles[key] = Role("optimizer" if is_optimizer else kind, "/".join(route), None, route)
    incomplete = []
    # Some releases of Keras 2 wrote this format with the layers under another group.
    if not any(path.startswith("_layer_checkpoint_dependencies") for path in groups):
        for group, layer in layers.items():
            expected = _variable_names(group, architecture.arguments_of(layer))
            is_built = "build_config" in layer and not group.rpartition("/")[2].startswith("norm")
            is_absent = group not in groups and layer.get("class_name") != "InputLayer"
            if is_absent or (
                is_built and sizes[group] < min(len(expected), 1 + ("bias" in expected))
            ):
                incomplete.append(architecture.name_of(layer))
    return roles, incomplete
