"""`zimage convert`"""

from pathlib import Path
from typing import Annotated

from zimage import files
from zimage.cli import options
from zimage.cli.defaults import with_defaults
from zimage.cli.options import choice_option, option
from zimage.errors import CheckpointError, InputError
from zimage.files import home_expanded
from zimage.notices import printable
from zimage.request.kinds import Choice
from zimage.request.model import QUANT_MODES, ModelSpec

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
    endings = (".safetensors", ".sft") if quant in SAFETENSORS_MODES else (".gguf",)
    if output.suffix.lower() not in endings:
        raise InputError(f"{quant} is written as a {endings[0]} file, but the output is {output}; give it that ending")
    with files.writing(output):
        files.try_writing(output, exact=True)

    from tqdm import tqdm

    from zimage import devices
    from zimage.checkpoint.checkpoint import open_transformer, variant_of
    from zimage.checkpoint.converting import converted_bytes

    spec = with_defaults(spec).located()
    where = devices.choose_device(spec.device)
    part = open_transformer(spec)
    if output.exists() and any(output.samefile(tensor.file.path) for tensor in part.tensors.values()):
        raise InputError(f"the output {output} is the file that is read, which would be lost; name another with -o")
    if output.exists() and (other := _other_weights(output)):
        raise InputError(f"the output {output} holds {other}, which would be lost; name another with -o")

    def count(total: int) -> None:
        bar.total = total
        bar.update()

    bar = tqdm(unit=" tensors", disable=None)  # None shows it only on a terminal.
    with bar, devices.working(where, "converting", "try --device cpu"), files.writing(output):
        files.write_atomically(output.resolve(), converted_bytes(part, variant_of(spec, part), quant, where, count))
    print(printable(str(output)))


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
