"""Writes the tables of docs/other-tools.md, from the table of each tool in zimage/pictures/other_tools."""

from collections import defaultdict
from pathlib import Path

from performance_doc import ROOT, filled, table

from zimage.pictures.other_tools import automatic1111, civitai, invokeai, stable_diffusion_cpp, swarmui
from zimage.pictures.other_tools.comfyui.nodes import NODES, Job
from zimage.pictures.other_tools.rules import Differs, NoEffect, Only, Rule, Table

PAGE = ROOT / "docs/other-tools.md"
TABLES = {
    "automatic1111": automatic1111.TABLE,
    "civitai": civitai.TABLE,
    "stable_diffusion_cpp": stable_diffusion_cpp.TABLE,
    "swarmui": swarmui.TABLE,
    "invokeai": invokeai.TABLE,
}
HONOURED, ONLY, DIFFERS, NO_EFFECT = "Honoured", "Only at this value", "Drawn, but may differ", "No effect"


def _treatment(rule: Rule) -> str:
    return {Only: ONLY, Differs: DIFFERS, NoEffect: NO_EFFECT}.get(type(rule), HONOURED)


def _field(name: str, rule: Rule) -> str:
    if isinstance(rule, Only):
        return f"`{name}` ({' or '.join(map(str, rule.neutral))})"
    if isinstance(rule, Differs) and rule.unless:
        return f"`{name}` (unless {' or '.join(rule.unless)})"
    return f"`{name}`"


def _by_treatment(fields: Table) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name, rule in fields.items():
        groups[_treatment(rule)].append(_field(name, rule))
    return {treatment: groups[treatment] for treatment in (HONOURED, ONLY, DIFFERS, NO_EFFECT) if groups[treatment]}


def _fields(fields: Table) -> str:
    rows = ([treatment, ", ".join(names)] for treatment, names in _by_treatment(fields).items())
    return table(["Treatment", "Fields"], *rows, has_figures=False)


def _nodes() -> str:
    rows = []
    for job in Job:
        nodes = {kind: known for kind, known in NODES.items() if known.job == job}
        inputs = _by_treatment({name: rule for known in nodes.values() for name, rule in known.inputs.items()})
        limits = [f"{each}: {', '.join(inputs[each])}." for each in (ONLY, DIFFERS) if each in inputs]
        rows.append([job.value, ", ".join(f"`{kind}`" for kind in nodes), " ".join(limits)])
    return table(["Job", "Nodes", "Limits on their inputs"], *rows, has_figures=False)


def _block(name: str) -> str:
    return _nodes() if name == "comfyui" else _fields(TABLES[name])


def generated() -> dict[Path, str]:
    return {PAGE: filled(PAGE, _block)}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, "utf-8")
