"""What each tensor is to a model: whose it is, and whether only training needs it."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from bundle.graph import paths
from bundle.graph.objects import Node, ObjectGraph, follow, keys_of
from bundle.graph.paths import Path

# TF1 names a slot after its variable and its optimizer, with a number from the second on.
_TF1_SLOT = re.compile(
    r"(?P<variable>.+)(?:"
    r"/(?:\w*Adam\w*|Nadam|Adagrad\w*|ProximalAdagrad|Adadelta|Adafactor\w*|RMSProp\w*|Momentum\w*"
    r"|Ftrl\w*|LAMB\w*|LARS\w*|Lion|adam_[mv]|lamb_[mv]|adafactor_\w+)(?:_[0-9]+)?"
    r"|_slot_(?:m|v|vr|vc)"  # Mesh TensorFlow
    r")"
)
_TF1_OPTIMIZER_OWN = re.compile(
    r"(?:.*/)?beta[12]_power(?:_[0-9]+)?"
    # Keras optimizers in graph mode make their variables in a scope of their own.
    r"|(?:training(?:_[0-9]+)?/)?(?:Adam|Adamax|Nadam|SGD|RMSprop|Adagrad|Adadelta|Ftrl)(?:_[0-9]+)?/.+"
)

# An older Keras optimizer without slots can be told only by having no children but these.
_SETTINGS = {"iter", "decay", "learning_rate", "momentum", "beta_1", "beta_2", "rho"}
# Newer optimizers also point to the weights that they train.
_TRAINED = "_trainable_variables"


class Role(NamedTuple):
    """What the object graph says of one tensor."""

    node: Node
    path: Path
    variable_name: str | None
    is_optimizer_state: bool


def is_tf1_optimizer_state(name: str, exists: Callable[[str], bool]) -> bool:
    """Whether a name follows one of TF1's conventions for an optimizer's variables."""
    slot = _TF1_SLOT.fullmatch(name)
    if slot is None:
        return _TF1_OPTIMIZER_OWN.fullmatch(name) is not None
    # These endings are unmistakable; a layer might be called "Momentum" or "Lion".
    if re.search(r"/(?:Adam(?:_[0-9]+)?|adam_[mv])$", name):
        return True
    # An optimizer's scope may come before the variable's name.
    parts = slot["variable"].split("/")
    return any(exists("/".join(parts[start:])) for start in range(min(len(parts), 4)))


def roles(graph: ObjectGraph, names: Sequence[str]) -> dict[str, Role]:
    """The role of each of the sorted `names` that the graph knows."""
    state = _optimizer_state(graph)
    found: dict[str, Role] = {}
    for node in graph.nodes:
        for attribute in node.attributes:
            for key in keys_of(attribute, names):
                # Of several routes to a shared object, prefer the one in its key.
                spelled = paths.split_key(key)
                path = spelled[0] if spelled and follow(graph.root, spelled[0]) is node else None
                role = Role(
                    node, path or node.edges, attribute.variable_name or None, node in state
                )
                found.setdefault(key, role)
    return found


def _optimizer_state(graph: ObjectGraph) -> set[Node]:
    """Slots, and the objects that only an optimizer holds."""
    optimizers = {node for node in graph.nodes if _is_optimizer(node)}
    optimizers |= {n.children["optimizer"] for n in graph.nodes if "optimizer" in n.children}
    optimizers.discard(graph.root)
    trained = [node.children[_TRAINED] for node in optimizers if _TRAINED in node.children]
    model = _reach([graph.root, *trained], avoid=optimizers)
    slots = {slot.node for node in graph.nodes for slot in node.slots}
    return slots | _reach(optimizers, avoid=model)


def _is_optimizer(node: Node) -> bool:
    """Only marks that no model has by chance count, because a wrong yes would strip weights."""
    names = node.children.keys()
    is_older = {"iter", "decay"} <= names <= _SETTINGS
    is_newer = "_variables" in names and ("_iterations" in names or "iterations" in names)
    return bool(node.slots) or is_older or is_newer


def _reach(start: Iterable[Node], avoid: set[Node]) -> set[Node]:
    seen = set(start) - avoid
    stack = list(seen)
    while stack:
        for child in stack.pop().children.values():
            if child not in seen and child not in avoid:
                seen.add(child)
                stack.append(child)
    return seen
