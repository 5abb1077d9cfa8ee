"""A graph's nodes, and the wires between them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from zimage.errors import InputError
from zimage.pictures.other_tools.comfyui.nodes import NODES, Job
from zimage.pictures.other_tools.recipe import MAX_NAME_CHARACTERS
from zimage.pictures.other_tools.rules import rule_for
from zimage.request.kinds import MAX_PROMPT_CHARACTERS, shown

# Wires can run in a circle, and one node can be reached in very many ways. So the inputs that are visited are counted.
MAX_VISITS = 100_000
# Long texts count as well, at one visit for so many characters.
CHARACTERS_A_VISIT = 1000


@dataclass(frozen=True, eq=False)
class Node:
    id: str
    kind: str
    inputs: Mapping[str, Any]
    size: int
    """What a visit to it counts for."""

    @property
    def job(self) -> Job | None:
        return NODES[self.kind].job if self.kind in NODES else None

    def __str__(self) -> str:
        return f"the node {shown(self.kind)}"


class NotHeld(Exception):
    """A node worked a value out while the graph ran, so the graph does not hold it."""

    def __init__(self, node: Node) -> None:
        self.node = node


class Graph:
    def __init__(self, entries: Mapping[str, Any]) -> None:
        self.nodes = {
            key: Node(key, entry["class_type"][:MAX_NAME_CHARACTERS], entry["inputs"], _size(entry["inputs"]))
            for key, entry in entries.items()
            if isinstance(entry, dict)
            and isinstance(entry.get("class_type"), str)
            and isinstance(entry.get("inputs"), dict)
        }
        self._visits = 0

    def ends(self) -> list[Node]:
        """Returns the nodes whose results no other node takes."""
        taken = {str(value[0]) for node in self.nodes.values() for value in node.inputs.values() if is_wire(value)}
        return [node for node in self.nodes.values() if node.id not in taken]

    def trail(self, wire: Any, *through: str) -> list[Node]:
        """Returns the nodes back along a wire, the nearest first. It goes on through any of these inputs."""
        nodes = []
        while is_wire(wire := self.past_switches(wire)):
            nodes.append(node := self._visit(wire))
            wire = next((node.inputs[name] for name in through if is_wire(node.inputs.get(name))), None)
        return nodes

    def value(self, given: Any) -> Any:
        """Returns an input's value, from behind any wires."""
        given = self.past_switches(given)
        if not is_wire(given):
            return given
        node = self._visit(given)
        if node.job != Job.VALUE or node.inputs.keys() != NODES[node.kind].inputs.keys():
            raise NotHeld(node)
        values = {name: self.value(each) for name, each in node.inputs.items()}
        if node.kind != "StringConcatenate":
            [value] = values.values()
            return value
        parts = [values["string_a"], values["delimiter"], values["string_b"]]
        if not all(isinstance(part, str) for part in parts) or sum(map(len, parts)) > MAX_PROMPT_CHARACTERS:
            raise NotHeld(node)
        return "".join(parts)

    def past_switches(self, given: Any) -> Any:
        """Returns the input that the switches on a wire let through. It stops at one whose choice is not held."""
        while is_wire(given):
            node = self._visit(given)
            if node.job != Job.SWITCH or not all(rule_for(NODES[node.kind].inputs, name) for name in node.inputs):
                break
            if node.kind == "ComfySwitchNode":
                try:
                    given = node.inputs.get("on_true" if self.value(node.inputs.get("switch")) else "on_false")
                except NotHeld:
                    break
            else:  # It takes the first wire that is connected.
                given = next(iter(node.inputs.values()), None)
        return given

    def _visit(self, wire: list[Any]) -> Node:
        node = self.nodes.get(str(wire[0]))
        if node is None:
            raise InputError(f"a wire of its graph leads to the node {shown(wire[0])}, which is missing or damaged")
        self._visits += node.size
        if self._visits > MAX_VISITS:
            raise InputError("its graph's wires run in a circle, or are too many to follow")
        return node


def is_wire(value: Any) -> bool:
    """A wire is the id of a node and the number of one of its outputs."""
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str | int) and type(value[1]) is int


def _size(inputs: Mapping[str, Any]) -> int:
    return 1 + len(inputs) + len(str(inputs)) // CHARACTERS_A_VISIT
