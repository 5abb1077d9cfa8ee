"""`zimage download`"""

import json
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from zimage import files
from zimage.cli import options
from zimage.cli.convert import MODES, check_output, suffix_of, write_converted
from zimage.cli.defaults import OF_THE_MODEL, config_file, with_defaults
from zimage.cli.options import choice_option, option
from zimage.cli.terminal import print_lines
from zimage.errors import InputError
from zimage.notices import tell
from zimage.request.model import QUANT_MODES, VARIANTS, ModelSpec

if TYPE_CHECKING:
    from zimage.checkpoint.checkpoint import Checkpoint


@options.with_quiet
@options.with_flags("spec", ModelSpec, only=[*OF_THE_MODEL, "models_dir", "device"])
def download(
    *,
    quant: Annotated[
        str | None,
        choice_option(
            "--quant", choice=MODES, help="Also write the transformer so, and print the config that uses it."
        ),
    ] = None,
    output: Annotated[
        Path | None, option("--output", "-o", metavar="FILE", help="For --quant. [default: in your data folder]")
    ] = None,
    spec: ModelSpec,
) -> None:
    quant = quant and MODES.parse("--quant", quant)
    if output and not quant:
        raise InputError("-o names the file that --quant writes; give that too, or leave it out")
    if output and quant:
        check_output(output := files.home_expanded(output), quant)
    spec = with_defaults(spec).located()
    if quant:
        from zimage import devices

        devices.choose_device(spec.device)  # A device that is not there must not cost a download.
    checkpoint = _fetch_and_check(spec)
    if quant:
        converted = _converted(checkpoint, spec, quant, output)
        tell(f"To use it, put these lines in {config_file()}, in the place of any that have the same names:")
        print_lines(_config_lines(checkpoint, replace(spec, diffusion_model=converted), quant))


def _fetch_and_check(spec: ModelSpec) -> "Checkpoint":
    from zimage.checkpoint.checkpoint import open_checkpoint
    from zimage.checkpoint.downloads import verify_cached

    start = time.time()
    checkpoint = open_checkpoint(spec)
    checkpoint.tokenize("a lovely cat")
    weights = {tensor.file.path for part in checkpoint.parts for tensor in part.tensors.values()}
    for path in sorted(weights):
        verify_cached(path, unless_written_after=start)
    tell(f"{checkpoint.name} is ready, with {sum(path.stat().st_size for path in weights) / 1e9:.2f} GB of weights.")
    return checkpoint


def _converted(checkpoint: "Checkpoint", spec: ModelSpec, quant: str, output: Path | None) -> Path:
    """Returns the transformer's file in this format. Running the command again, as a service may, writes nothing."""
    from platformdirs import user_data_path

    from zimage.checkpoint.fingerprint import fingerprint

    part = checkpoint.transformer
    if part.modes == {quant} and spec.diffusion_model and not output:
        return spec.diffusion_model
    if part.modes:
        raise InputError(f"{part.origin} is quantised already, and would lose more; name the original with --model")
    if not output:
        name = f"{checkpoint.variant}-{fingerprint([part])}-{quant}{suffix_of(quant)}"
        output = user_data_path("zimage", appauthor=False) / "models" / name
        if output.exists():
            return output
        with files.writing(output):
            output.parent.mkdir(parents=True, exist_ok=True)
    write_converted(part, None if checkpoint.variant_is_assumed else checkpoint.variant, quant, spec.device, output)
    return output


def _config_lines(checkpoint: "Checkpoint", spec: ModelSpec, quant: str) -> list[str]:
    values = {name: value for name, value in spec.to_json().items() if name in OF_THE_MODEL}
    # An FP8 file has eight-bit activations only if they are asked for, and another default would convert the file anew.
    values["quant"] = quant if quant in QUANT_MODES else "none"
    # A single file has no scheduler, which is where a model's folder keeps a shift of its own.
    if checkpoint.defaults.shift != VARIANTS[checkpoint.variant].shift:
        values["flow_shift"] = checkpoint.defaults.shift
    return [f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in values.items()]
