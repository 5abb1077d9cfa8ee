"""`zimage serve`"""

import functools
import importlib.util
from pathlib import Path
from typing import Annotated

from typer import Option

from zimage.cli import options
from zimage.cli.terminal import tell
from zimage.errors import InputError
from zimage.request.request import DEFAULT_MODEL, check_memory_options, check_range

EXTRA = ("fastapi", "uvicorn", "python_multipart", "prometheus_client")


def serve(
    host: Annotated[str, Option(help="Any address but this machine's own needs --api-key.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="ZIMAGE_API_KEY", help="What clients must send as a bearer.")] = None,
    queue: Annotated[int, Option(help="Requests that each GPU accepts at a time.")] = 64,
    lora_dir: Annotated[Path | None, Option(metavar="FOLDER", help="LoRAs that requests may name.")] = None,
    no_metadata: options.NoMetadata = False,
    replicas: Annotated[int | None, Option(help="Serve from so many GPUs, on Ray.")] = None,
    ray_address: options.RayAddress = None,
    model: options.Model = None,
    variant: options.Variant = None,
    diffusion_model: options.DiffusionModel = None,
    llm: options.Llm = None,
    vae: options.Vae = None,
    tokenizer: options.Tokenizer = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    quant: options.Quant = None,
    max_vram: options.MaxVram = None,
) -> None:
    """Keep the model warm behind the OpenAI images API, with a page to draw in."""
    if not all(map(importlib.util.find_spec, EXTRA)):
        raise InputError("serving needs FastAPI and uvicorn; install zimage with the extra [serve]")
    from zimage.serve import app
    from zimage.serve.exchange import Backend, Desk
    from zimage.serve.guard import is_loopback
    from zimage.serve.lora_folder import LoraFolder
    from zimage.service.worker import Studio

    flags = options.ModelFlags(model, diffusion_model, llm, vae, tokenizer, device, dtype, quant, max_vram, variant)
    check_memory_options(flags.mode, max_vram)
    check_range("--port", port, 0, 65_535, "try 8000")
    check_range("--queue", queue, 1, 10_000, "try 64")
    options.check_workers("--replicas", replicas, ray_address)
    if not api_key and not is_loopback(host):
        raise InputError(f"{host} can be reached from other machines, so it needs --api-key or ZIMAGE_API_KEY")
    if lora_dir and not (lora_dir := lora_dir.expanduser().absolute()).is_dir():
        raise InputError(f"--lora-dir {lora_dir} is not a folder")
    listener = app.listen(host, port)
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"

    backend: Backend
    if replicas:
        from zimage.service.cluster import connect

        actor_options = connect(ray_address, replicas, device)
        from zimage.service.replicas import Replicas

        opener = functools.partial(options.open_pipeline, flags.absolute())
        backend = Replicas(functools.partial(Studio, opener, lora_dir, not no_metadata), replicas, actor_options)
    else:
        backend = Studio(functools.partial(options.open_pipeline, flags), lora_dir, not no_metadata)
    desk = Desk(backend, LoraFolder(lora_dir), queue * (replicas or 1))
    name = diffusion_model.stem if diffusion_model else Path(model or DEFAULT_MODEL).resolve().name
    tell(f"listening on {url}, and loading the model")
    app.run(app.make_app(desk, name, api_key), desk, listener, lambda: tell("ready"))
