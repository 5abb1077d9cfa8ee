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
LEAST_OF_A_COPY = 0.9


def _call(name: str) -> str:
    parameters = inspect.signature(OPS[name]).parameters.values()
    plain = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    return f"`{name}{plain}`"


def calls() -> str:
    rows = ([_call(name), OPS[name].summary] for name in sorted(OPS))
    return table(["call", "what it gives"], *rows).replace("---:", "---")


def _kinds(variants: list[str]) -> str:
    """Every pairing of two sets of types is written as the two sets."""
    firsts, seconds = (dict.fromkeys(each.partition("/")[side] for each in variants) for side in (0, 2))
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
            alike[_kinds(some), cells].append(f"`{name}`")
    rows = ([", ".join(names), kinds, *cells] for (kinds, cells), names in alike.items())
    return table(["ops", "types", *BACKENDS], *rows).replace("---:", "---")


def _spread(ratios: list[float]) -> str:
    return f"{min(ratios):.2f}, {statistics.median(ratios):.2f}" if ratios else ""


def speeds() -> str:
    results, cases = json.loads((ROOT / "benchmarks/ops.json").read_text()), defaultdict(list)
    for row in results["rows"]:
        cases[row[0]].append(dict(zip(results["columns"], row, strict=True)))

    def ratios(rows: list[dict], rival: str) -> list[float]:
        return [row[rival] / row["seconds"] for row in rows if row[rival]]

    rows = []
    for name, own in cases.items():
        copies = ratios(own, "copy_seconds")
        slow = sum(ratio < LEAST_OF_A_COPY for ratio in copies)
        rows.append(
            [f"`{name}`", str(len(own)), _spread(ratios(own, "torch_seconds")), _spread(copies), str(slow or "")]
        )
    header = ["op", "cases", "over torch: least, median", "over a copy: least, median", "under 0.9 of a copy"]
    return f"Measured on one {results['card']}, with torch {results['versions']['torch']}.\n\n{table(header, *rows)}"


def generated() -> dict[Path, str]:
    return {PAGE: filled(PAGE, lambda name: globals()[name]())}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, "utf-8")
