"""Making object graphs that TensorFlow restores: new ones, and ones with tensors changed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from bundle.graph import paths
from bundle.graph.objects import Node, ObjectGraph, keys_of
from bundle.graph.paths import Path
from bundle.pb import checkpoint_pb2 as pb


def build(objects: Iterable[tuple[Path, bool]]) -> bytes:
    """The graph of a tree, from each object's path and whether it is a variable, parents first."""
    graph = pb.TrackableObjectGraph()
    ids: dict[Path, int] = {}
    for path, is_variable in objects:
        ids[path] = len(graph.nodes)
        node = graph.nodes.add()
        if path:
            graph.nodes[ids[path[:-1]]].children.add(node_id=ids[path], local_name=path[-1])
        if is_variable:
            key = paths.key_for(path)
            node.attributes.add(name=paths.VARIABLE, full_name="Variable", checkpoint_key=key)
    _mark_values(graph)
    return graph.SerializeToString()


def rewrite(
    original: ObjectGraph, names: Sequence[str], targets: Mapping[str, str]
) -> tuple[bytes | None, set[str]]:
    """The graph after each of the sorted `names` has gone to its target, or been dropped.

    Returns it, or None if it would name no tensor, and the targets that it does name.
    """
    graph = pb.TrackableObjectGraph()
    graph.CopyFrom(original._message)
    had_values = _holding_values(graph)
    named: set[str] = set()
    moves: list[tuple[Path, Node]] = []
    for node, message in zip(original.nodes, graph.nodes, strict=True):
        for index, attribute in reversed(list(enumerate(node.attributes))):
            keys = keys_of(attribute, names)
            key = _new_key(attribute.key, keys, targets)
            if key is None:
                del message.attributes[index]
                continue
            message.attributes[index].checkpoint_key = key
            named.update(targets[old] for old in keys)
            spelled = paths.split_key(key)
            if key != attribute.key and spelled and spelled[0] and paths.SLOT not in spelled[0]:
                moves.append((spelled[0], node))
    if not named and targets.keys() - {paths.GRAPH_KEY}:
        return None, named
    _add_routes(graph, moves)
    _remove_nodes(graph, had_values - _holding_values(graph) - {0})
    _mark_values(graph)
    return graph.SerializeToString(), named


def _new_key(key: str, keys: list[str], targets: Mapping[str, str]) -> str | None:
    """An attribute's new key, if all its tensors are kept and still end as TensorFlow needs."""
    ending = key[key.rfind(paths.ATTRIBUTES) :] if paths.ATTRIBUTES in key else ""
    found = set()
    for old in keys:
        suffix = old.removeprefix(key)
        if old not in targets or not targets[old].endswith(ending + suffix):
            return None
        found.add(targets[old].removesuffix(suffix))
    return found.pop() if len(found) == 1 else None


def _add_routes(graph: pb.TrackableObjectGraph, moves: list[tuple[Path, Node]]) -> None:
    """Make each path lead to its node, since TensorFlow restores by edges and not by keys."""
    edges = [{child.local_name: child for child in node.children} for node in graph.nodes]
    for path, target in moves:
        id = 0
        for depth, name in enumerate(path, 1):
            if name not in edges[id]:
                edges[id][name] = graph.nodes[id].children.add(local_name=name, node_id=len(edges))
                if depth < len(path):
                    fresh = graph.nodes.add()
                    edges.append({})
                    if depth == len(path) - 1 and target._parent:
                        # If this is an optimizer under a new name, its slots go with it.
                        fresh.slot_variables.extend(
                            graph.nodes[target._parent[0].id].slot_variables
                        )
            if depth == len(path):
                edges[id][name].node_id = target.id
            id = edges[id][name].node_id


def _holding_values(graph: pb.TrackableObjectGraph) -> set[int]:
    """The nodes from which some saved value can be reached."""
    parents = defaultdict(list)
    for id, node in enumerate(graph.nodes):
        for child in node.children:
            parents[child.node_id].append(id)
        for slot in node.slot_variables:
            parents[slot.slot_variable_node_id].append(id)
    stack = [id for id, n in enumerate(graph.nodes) if n.attributes or n.registered_saver.name]
    found = set(stack)
    while stack:
        fresh = set(parents[stack.pop()]) - found
        found |= fresh
        stack += fresh
    return found


def _remove_nodes(graph: pb.TrackableObjectGraph, gone: set[int]) -> None:
    kept = [id for id in range(len(graph.nodes)) if id not in gone]
    new_id = {id: position for position, id in enumerate(kept)}
    result = pb.TrackableObjectGraph()
    for old in (graph.nodes[id] for id in kept):
        node = result.nodes.add()
        node.CopyFrom(old)
        del node.children[:], node.slot_variables[:]
        for child in old.children:
            if child.node_id in new_id:
                node.children.add(node_id=new_id[child.node_id], local_name=child.local_name)
        for slot in old.slot_variables:
            if slot.original_variable_node_id in new_id and slot.slot_variable_node_id in new_id:
                node.slot_variables.add(
                    original_variable_node_id=new_id[slot.original_variable_node_id],
                    slot_name=slot.slot_name,
                    slot_variable_node_id=new_id[slot.slot_variable_node_id],
                )
    graph.CopyFrom(result)


def _mark_values(graph: pb.TrackableObjectGraph) -> None:
    # A wrong "false" here would make TensorFlow skip variables that are created after a restore.
    holding = _holding_values(graph)
    for id, node in enumerate(graph.nodes):
        node.has_checkpoint_values.value = id in holding
