"""From single nodes and inputs to a recipe. Every node that is met goes through `accepts`."""

import re
from dataclasses import dataclass
from typing import Any

from zimage.pictures.other_tools.comfyui.graph import Graph, Node, NotHeld
from zimage.pictures.other_tools.comfyui.nodes import NODES, Job
from zimage.pictures.other_tools.recipe import Recipe
from zimage.pictures.other_tools.rules import NO_EFFECT, READ_BY_MODULE, refuse_field, rule_for
from zimage.request.kinds import shown

# For each of the model's files: the input that a node passes it through, and the input that names it in a loader.
FILE_INPUTS = {
    "diffusion_model": ("model", "unet_name"),
    "llm": ("clip", "clip_name"),
    "vae": ("vae", "vae_name"),
    "control_net": ("model_patch", "name"),
}
PICTURE_INPUTS = ("images", "image", "pixels")
LORA_NAME = re.compile(r"""[^'"<>:]{1,100}\.safetensors|<lora:[^<>]{1,100}>""")
MAX_SEARCHED_CHARACTERS = 5000


@dataclass(frozen=True)
class Translator:
    graph: Graph
    recipe: Recipe

    def accepts(self, node: Node, *jobs: Job) -> bool:
        """Returns whether the node has one of these jobs. If not, it is refused, and so is any unknown input."""
        if node.job not in jobs:
            self.refuse(node)
            return False
        for name, given in node.inputs.items():
            rule = rule_for(NODES[node.kind].inputs, name)
            if rule is None:
                refuse_field(self.recipe, name, given)
            elif rule not in (READ_BY_MODULE, NO_EFFECT):
                rule.apply(self.recipe, name, self.value_or_none(given))
        return True

    def refuse(self, node: Node) -> None:
        self.recipe.refuse(node.kind, f"{node} in that place" if node.job else str(node))
        may_load_loras = any("lora" in name.lower() for name in (node.kind, *node.inputs))
        if may_load_loras and "loras" not in self.recipe.needed:
            names = LORA_NAME.findall(str(node.inputs)[:MAX_SEARCHED_CHARACTERS])
            self.recipe.need("loras", f"those of {node}" + (f", which names {', '.join(names)}" if names else ""))

    def value_or_none(self, given: Any) -> Any:
        try:
            return self.graph.value(given)
        except NotHeld:
            return None

    def value_for(self, setting: str, given: Any) -> Any:
        """Returns an input's value. If the graph does not hold it, this returns None, and the user must give it."""
        try:
            value = self.graph.value(given)
        except NotHeld as error:
            self.recipe.need(setting, f"{error.node} made it, so the graph does not hold it")
            return None
        if value is None:
            self.recipe.need(setting, "the graph does not hold it")
        return value

    def set(self, setting: str, given: Any) -> None:
        if (value := self.value_for(setting, given)) is not None:
            self.recipe.set(setting, value)

    def read_file(self, setting: str, wire: Any, *on_the_way: Job) -> list[Node]:
        """Follows a wire to its loader. Returns the accepted nodes on it, from the loader on."""
        through, name_input = FILE_INPUTS[setting]
        nodes = [node for node in self.graph.trail(wire, through)[::-1] if self.accepts(node, Job.LOADER, *on_the_way)]
        inputs = nodes[0].inputs if nodes and nodes[0].job == Job.LOADER else {}
        name = self.value_for(setting, inputs.get(name_input, inputs.get("ckpt_name")))
        if name is None:
            return nodes
        if self.recipe.files.get(setting, name) == name:
            self.recipe.set_file(setting, name)
        else:
            self.recipe.refuse(f"second {setting}", f"a second file for `{setting}`, {shown(name)}", setting)
        return nodes

    def loaded_picture(self, wire: Any) -> Node | None:
        """Returns the node that loads a wire's picture. Any node that changes the picture on its way is refused."""
        nodes = [node for node in self.graph.trail(wire, *PICTURE_INPUTS) if self.accepts(node, Job.PICTURE)]
        return nodes[0] if nodes else None

    def need_picture(self, setting: str, loader: Node | None) -> None:
        """A picture may name no path, so the user gives the file."""
        name = self.value_or_none(loader.inputs.get("image")) if loader else None
        self.recipe.need(setting, f"the picture {shown(name)}" if name else "the picture that the graph gave it")
