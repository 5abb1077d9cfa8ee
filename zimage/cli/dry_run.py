"""`--dry-run`: what a command would draw. It opens no model, and writes no file."""

from collections.abc import Iterable

from zimage.cli.runs import Planned, described
from zimage.cli.terminal import print_json, print_lines
from zimage.request.aspect import Aspect
from zimage.request.dialects import SETTINGS


def print_plan(pictures: Iterable[Planned], aspect: Aspect | None, as_json: bool) -> None:
    for request, file, columns in pictures:
        details = described(request, columns)
        if aspect and aspect.applies_to(request):  # The size is known only once the model is.
            details["settings"]["aspect"] = str(aspect)
        if as_json:
            print_json({"file": file and str(file)} | details)
            continue
        settings = [_in_words(name, value) for name, value in details["settings"].items()]
        line = f"seed {request.seed}: {request.prompt}" + (f"  ({', '.join(settings)})" if settings else "")
        print_lines([(f"{line}  -> {file}" if file else line).replace("\n", r"\n")])


def _in_words(name: str, value: object) -> str:
    if isinstance(value, list):
        loras = (lora["file"] if lora["strength"] is None else f"{lora['file']}:{lora['strength']:g}" for lora in value)
        return f"lora {';'.join(loras)}"
    if name not in SETTINGS:
        return f"{name} {value}"
    spelling = SETTINGS[name].as_field
    return f"{spelling.name} {spelling.typed(value)}"
