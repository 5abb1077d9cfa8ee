"""`zimage convert`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from zimage import files
from zimage.cli import options
from zimage.cli.defaults import with_defaults
from zimage.cli.options import choice_option, option
from zimage.cli.terminal import print_lines
from zimage.errors import CheckpointError, InputError
from zimage.files import home_expanded
from zimage.request.kinds import Choice
from zimage.request.model import QUANT_MODES, ModelSpec

if TYPE_CHECKING:
    from zimage.checkpoint.part import Part

SAFETENSORS_MODES = ("int8", "fp8", "nvfp4")
MODES = Choice.of(SAFETENSORS_MODES + QUANT_MODES)


@options.with_quiet
@options.with_flags("spec", ModelSpec, only=["model", "variant", "diffusion_model", "models_dir", "device"])
def convert(
    *,
    quant: Annotated[
        str,
        choice_option(
            "--quant", choice=MODES, help="int8, fp8 and nvfp4 make ComfyUI's safetensors, and the others GGUF."
        ),
    ],
    output: Annotated[Path, option("--output", "-o", metavar="FILE", help="A .safetensors or .gguf file.")],
    spec: ModelSpec,
) -> None:
    quant, output = MODES.parse("--quant", quant), home_expanded(output)
    check_output(output, quant)

    from zimage import devices
    from zimage.checkpoint.checkpoint import open_transformer, variant_of

    spec = with_defaults(spec).located()
    devices.choose_device(spec.device)  # A mistake should not wait for a download.
    part = open_transformer(spec)
    write_converted(part, variant_of(spec, part), quant, spec.device, output)
    print_lines([str(output)])


def suffix_of(quant: str) -> str:
    return ".safetensors" if quant in SAFETENSORS_MODES else ".gguf"


def check_output(output: Path, quant: str) -> None:
    suffix = suffix_of(quant)
    if output.suffix.lower().replace(".sft", ".safetensors") != suffix:
        raise InputError(f"{quant} is written as a {suffix} file, but the output is {output}; give it that ending")
    with files.writing(output):
        files.try_writing(output, exact=True)


def write_converted(part: "Part", variant: str | None, quant: str, device: str | None, output: Path) -> None:
    from tqdm import tqdm

    from zimage import devices
    from zimage.checkpoint.converting import converted_bytes

    where = devices.choose_device(device)
    if output.exists() and any(output.samefile(tensor.file.path) for tensor in part.tensors.values()):
        raise InputError(f"the output {output} is the file that is read, which would be lost; name another with -o")
    if output.exists() and (other := _other_weights(output)):
        raise InputError(f"the output {output} holds {other}, which would be lost; name another with -o")

    def count(total: int) -> None:
        bar.total = total
        bar.update()

    bar = tqdm(unit=" tensors", disable=None)  # None shows it only on a terminal.
    with bar, devices.working(where, "converting", "try --device cpu"), files.writing(output):
        files.write_atomically(output.resolve(), converted_bytes(part, variant, quant, where, count))


def _other_weights(path: Path) -> str | None:
    """Only a transformer by itself, such as the result of an earlier conversion, may be replaced."""
    from zimage.checkpoint.containers.headers import read_header
    from zimage.checkpoint.part import tensors_and_config
    from zimage.checkpoint.part_kinds import PART_KINDS, TRANSFORMER

    try:
        tensors, _ = tensors_and_config(read_header(path))
    except (CheckpointError, ValueError):
        return None
    kinds = [kind for kind in PART_KINDS if kind.prefix_in(tensors) is not None]
    if kinds == [TRANSFORMER] and not path.with_name("config.json").exists():
        return None
    return f"a model's {kinds[0].title}" if kinds else "other weights"
