"""Which tensors a model computes with, and readable names for them."""

import re
from collections import Counter
from collections.abc import Container, Mapping

from bundle.graph import paths
from bundle.graph.roles import Kind, Role
from bundle.tensor.records import Record

_SHADOW = re.compile(r"(?P<variable>.+)/(?:ExponentialMovingAverage|EMA|ema)(?:_[0-9]+)?")
_SETTING = re.compile(
    r"(?:global_)?step|epochs?|iter(?:ations?)?|learning_rate|lr|(?:current_)?loss_scale|local_step"
)
# TF1 keeps this beside a moving average whose bias it corrects.
_UNBIASING = re.compile(r".*(?:moving_mean|moving_variance|ExponentialMovingAverage)/biased")
_DEFAULT_NAME = re.compile(r"(?:Variable|variable)(?:_[0-9]+)?")


def kind_of(record: Record, role: Role | None, keys: Container[str]) -> Kind:
    """What a variable is, if it is known not to be optimizer state."""
    name, spelled = record.name, paths.split_key(record.name)
    if not record.type.width or (spelled and spelled[1] != paths.VARIABLE):
        return "other"
    if role and role.kind != "weight":
        return role.kind
    route = role.route if role else spelled[0] if spelled else name.split("/")
    if not record.shape:
        is_number = record.type.kind in ("float", "complex")
        if not is_number or (route and _SETTING.fullmatch(route[-1]) and not _is_in_layer(role)):
            return "other"
    # Old batch normalisation has such averages of values that are no variables. Those are weights.
    shadow = _SHADOW.fullmatch(name)
    if shadow and any(ending in keys for ending in _endings(shadow["variable"])):
        return "average"
    return "other" if _UNBIASING.fullmatch(name) else "weight"


def _is_in_layer(role: Role | None) -> bool:
    """Whether a Keras layer holds a variable, which makes it a weight whatever it is called."""
    return role is not None and any(edge.startswith("layer_with_weights-") for edge in role.route)


def _endings(name: str) -> list[str]:
    """A name, and what it would be without a scope or two in front."""
    return [name.split("/", skipped)[-1] for skipped in range(3)]


def kind_of_constant(record: Record, was_variable: bool) -> Kind:
    """What a constant is. Shapes and axes are integers, and settings are mostly scalars."""
    is_number = record.type.kind in ("float", "complex", "quantised") or record.type.width == 1
    is_weight = is_number and record.type.kind != "bool" and (was_variable or record.shape)
    return "weight" if is_weight else "other"


def readable_names(keys: list[str], roles: Mapping[str, Role]) -> dict[str, str]:
    """A unique name for each weight: its variable's if that is enough, and else its route."""

    def route(key: str) -> str:
        if key in roles:
            return "/".join(roles[key].route) or key
        spelled = paths.split_key(key)
        return ("/".join(spelled[0]) if spelled else key.removesuffix(":0")) or key

    def preferred(key: str) -> str:
        name = (roles[key].variable_name if key in roles else None) or ""
        return name.removesuffix(":0") if name and not _DEFAULT_NAME.fullmatch(name) else route(key)

    names = {key: preferred(key) for key in keys}
    for fallback in (route, str):
        uses = Counter(names.values())
        names = {key: fallback(key) if uses[name] > 1 else name for key, name in names.items()}
    # A key that stands in for a name can itself be another weight's name. Keys never collide.
    return names if len(set(names.values())) == len(names) else {key: key for key in keys}
