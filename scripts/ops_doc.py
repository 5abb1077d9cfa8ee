"""Writes the tables of docs/ops.md, from the ops' declarations and from benchmarks/ops.json."""

import inspect
import json
import statistics
from collections import defaultdict
from pathlib import Path

from performance_doc import ROOT, filled, table

from zimage.conformance.support import BACKENDS, support
from zimage.ops import OPS

PAGE = ROOT / "docs/ops.md"


def _call(name: str) -> str:
    parameters = inspect.signature(OPS[name]).parameters.values()
    plain = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    return f"`{name}{plain}`"


def calls() -> str:
    rows = ([_call(name), OPS[name].summary] for name in sorted(OPS))
    return table(["call", "what it gives"], *rows, has_figures=False)


def _types(variants: list[str]) -> str:
    """Lists the variants. If they pair every type of one set with every type of another, it lists the two sets."""
    pairs = [variant.partition("/") for variant in variants]
    firsts = dict.fromkeys(first for first, _, _ in pairs)
    seconds = dict.fromkeys(second for _, _, second in pairs)
    if len(variants) > 3 and len(variants) == len(firsts) * len(seconds):
        return f"{', '.join(firsts)} with {', '.join(seconds)}"
    return ", ".join(variants)


def backends() -> str:
    alike = defaultdict(list)
    for name in sorted(OPS):
        variants = defaultdict(list)
        for variant, cells in support(OPS[name]).items():
            variants[cells].append(variant)
        for cells, some in variants.items():
            alike[_types(some), cells].append(f"`{name}`")
    rows = ([", ".join(names), types, *cells] for (types, cells), names in alike.items())
    return table(["ops", "types", *BACKENDS], *rows, has_figures=False)


def _spread(ratios: list[float]) -> str:
    return f"{min(ratios):.2f}, {statistics.median(ratios):.2f}" if ratios else ""


def speeds() -> str:
    results = json.loads((ROOT / "benchmarks/ops.json").read_text())
    cases = defaultdict(list)
    for row in results["rows"]:
        cases[row[0]].append(dict(zip(results["columns"], row, strict=True)))

    def ratios(rows: list[dict], rival: str) -> list[float]:
        return [row[rival] / row["seconds"] for row in rows if row[rival]]

    rows = []
    for name, own in cases.items():
        spreads = [_spread(ratios(own, rival)) for rival in ("torch_seconds", "copy_seconds")]
        rows.append([f"`{name}`", str(len(own)), *spreads])
    header = ["op", "cases", "against torch: worst, median", "against a copy: worst, median"]
    return f"Measured on one {results['card']}, with torch {results['versions']['torch']}.\n\n{table(header, *rows)}"


def generated() -> dict[Path, str]:
    tables = {"calls": calls, "backends": backends, "speeds": speeds}
    return {PAGE: filled(PAGE, lambda name: tables[name]())}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, "utf-8")
