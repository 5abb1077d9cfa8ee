"""`zimage serve`"""

import functools
import importlib.util
import re
import threading
from pathlib import Path
from typing import Annotated

from zimage.cli import options
from zimage.cli.announcing import open_model
from zimage.cli.defaults import lora_folder, with_defaults
from zimage.cli.options import option
from zimage.cli.warm import client
from zimage.errors import InputError
from zimage.files import home_expanded
from zimage.notices import tell
from zimage.request.kinds import Choice, Integer, shown
from zimage.request.model import DEFAULT_MODEL, ModelSpec

SERVING_PACKAGES = ("fastapi", "uvicorn", "python_multipart", "prometheus_client")
LOG_LEVEL = Choice.of(("debug", "info", "warning", "error"))


@options.with_flags("spec", ModelSpec)
def serve(
    *,
    host: Annotated[
        str, option(metavar="ADDRESS", show_default=True, help="Any address but this machine's own needs --api-key.")
    ] = "127.0.0.1",
    port: Annotated[int, option(metavar="N", show_default=True, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, option(metavar="KEY", envvar="ZIMAGE_API_KEY", help="What clients must send as a bearer.")
    ] = None,
    queue: Annotated[
        int, option(metavar="N", show_default=True, help="Requests that each GPU accepts at a time.")
    ] = 64,
    lora_dir: Annotated[
        Path | None, option(metavar="FOLDER", help="LoRAs that requests may name. [default: those in --models-dir]")
    ] = None,
    gallery: Annotated[
        Path | None, option(metavar="FOLDER", help="For the page's pictures. [default: in your data folder]")
    ] = None,
    allow_origin: Annotated[list[str] | None, option(metavar="URL", help="A web app that may call the APIs.")] = None,
    log_level: Annotated[
        str, options.choice_option(choice=LOG_LEVEL, show_default=True, help="Which requests get a line on stderr.")
    ] = "info",
    no_metadata: options.NoMetadata = False,
    replicas: Annotated[
        int | None, option(group="Many pictures", metavar="N", help="Serve from so many GPUs, on Ray.")
    ] = None,
    ray_address: options.RayAddress = None,
    spec: ModelSpec,
) -> None:
    if not all(map(importlib.util.find_spec, SERVING_PACKAGES)):
        raise InputError("serving needs FastAPI and uvicorn; install zimage with the extra [serve]")
    from platformdirs import user_data_path

    from zimage.serve import app, gallery_token, request_log, server
    from zimage.serve.gallery import Gallery
    from zimage.serve.guard import is_loopback
    from zimage.serve.lora_folder import LoraFolder
    from zimage.serve.state import ServerState
    from zimage.service.replicas import Replicas
    from zimage.service.worker import Worker

    Integer(0, 65_535, "try 8000").check("--port", port)
    Integer(1, 10_000, "try 64").check("--queue", queue)
    log_level = LOG_LEVEL.parse("--log-level", log_level)
    ray = options.ray_options("--replicas", replicas, ray_address)
    if not api_key and not is_loopback(host):
        raise InputError(f"{host} can be reached from other machines, so it needs --api-key or ZIMAGE_API_KEY")
    spec = with_defaults(spec, control=True).located()
    if lora_dir and not home_expanded(lora_dir).is_dir():
        raise InputError(f"--lora-dir {lora_dir} is not a folder")
    origins = list(map(_origin, allow_origin or []))
    data_folder = user_data_path("zimage", appauthor=False)
    token = None if api_key else gallery_token.load_or_create(data_folder / "gallery-token")
    kept = Gallery(home_expanded(gallery).absolute() if gallery else data_folder / "gallery")
    listener = server.listen(host, port)
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"

    request_log.log_to_stderr(log_level)
    client.ask("give way")
    state = ServerState(
        backend=Replicas(ray, spec) if ray else Worker(functools.partial(open_model, spec)),
        loras=LoraFolder(tuple(folder.absolute() for folder in lora_folder(spec, lora_dir).folders)),
        gpus=replicas or 1,
        capacity=queue * (replicas or 1),
        metadata=not no_metadata,
    )
    name = spec.diffusion_model.stem if spec.diffusion_model else Path(spec.model or DEFAULT_MODEL).resolve().name
    tell(f"listening on {url}, and loading the model")
    if token:
        tell(f"to draw in your browser, open this link, and keep it secret: {url}/#token={token}")
    tell(f"the page's pictures are kept in {kept.folder}")
    threading.Thread(target=kept.tidy, daemon=True).start()
    server.run(app.make_app(state, name, api_key, kept, origins, token), state, listener, lambda: tell("ready"))


def _origin(typed: str) -> str:
    """Returns it as a browser sends it."""
    if not re.fullmatch(r"https?://[\w.:\[\]-]+/?", typed, re.IGNORECASE):
        raise InputError(f"--allow-origin {shown(typed)} is not a scheme and a host, such as http://localhost:3000")
    return re.sub(r"^(http:.*):80$|^(https:.*):443$", r"\1\2", typed.lower().rstrip("/"))
