"""Writes the tables of docs/automatic1111-api.md, from the table that the server reads."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from performance_doc import ROOT, filled, table

from zimage.request.dialects import MENTION, Dialect
from zimage.serve.sdapi.fields import FIELDS, OPTIONS, Honoured, NoEffect, Only, Rule

PAGE = ROOT / "docs/automatic1111-api.md"


def _meaning(rule: Rule) -> str:
    if isinstance(rule, Honoured):
        meaning = MENTION.sub(lambda mention: f"`{Dialect.FLAGS.respell(mention[0])}`", rule.meaning)
        return f"Honoured. {meaning}".strip()
    if isinstance(rule, NoEffect):
        return f"No effect. {rule.reason}"
    if not isinstance(rule, Only):
        return f"Refused, unless it equals `{rule.other}`."
    allowed = " or ".join(f"`{json.dumps(value)}`" for value in rule.values)
    return f"Refused, unless it is {allowed or 'empty'}."


def _table(heading: str, rules: Mapping[str, Rule]) -> str:
    alike = defaultdict(list)
    for name, rule in rules.items():
        alike[rule.when.value or "any request", _meaning(rule)].append(f"`{name}`")
    rows = ([", ".join(names), *cells] for cells, names in alike.items())
    return table([heading, "Counts in", "Meaning"], *rows, has_figures=False)


def generated() -> dict[Path, str]:
    tables = {"fields": _table("Field", FIELDS), "options": _table("Option", OPTIONS)}
    return {PAGE: filled(PAGE, tables.__getitem__)}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, "utf-8")
