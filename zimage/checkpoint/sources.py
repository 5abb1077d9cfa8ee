"""Where a model's files come from: a folder, or the Hugging Face hub through its usual cache."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from zimage import files
from zimage.errors import CheckpointError
from zimage.files import home_expanded
from zimage.notices import tell

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


class Repository(Protocol):
    def first(self, *names: str) -> Path | None:
        """Returns the first of these files that the model has, fetched if need be."""

    def all(self, names: list[str]) -> list[Path]:
        """Returns files that the model must have, fetched if need be."""


@dataclass(frozen=True)
class Folder:
    path: Path

    def first(self, *names: str) -> Path | None:
        return next((self.path / name for name in names if (self.path / name).exists()), None)

    def all(self, names: list[str]) -> list[Path]:
        return [self.path / name for name in names]

    def __str__(self) -> str:
        return str(self.path)


@dataclass
class Hub:
    """What is in the cache is used as it is: the network is touched only for a file that is not.

    The first file that is found fixes the commit, so a branch that moves never mixes two versions.
    """

    repository: str
    revision: str | None = None
    cache_dir: str | Path | None = None
    token: str | bool | None = None
    local_files_only: bool = False

    def first(self, *names: str) -> Path | None:
        cached = {name: self._cached(name) for name in names}
        for path in cached.values():
            if isinstance(path, Path):
                return path
        # None means that the cache knows nothing. Any other value is its note that the hub has no such file.
        unknown = [name for name, path in cached.items() if path is None]
        for name in unknown:
            try:
                return self._download([name])[name]
            except CheckpointError as error:
                if not _is_absent(error):
                    raise
        return None

    def all(self, names: list[str]) -> list[Path]:
        paths = {name: self._cached(name) for name in names}
        if missing := [name for name, path in paths.items() if not isinstance(path, Path)]:
            paths |= self._download(missing)
        return [paths[name] for name in names]

    @property
    def _cache(self) -> Path:
        from huggingface_hub import constants

        return home_expanded(self.cache_dir or constants.HF_HUB_CACHE)

    def _cached(self, name: str) -> Any:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.repository, name, self._cache, self.revision)
        return self._pinned(Path(found), name) if isinstance(found, str) else found

    def _download(self, names: list[str]) -> dict[str, Path]:
        from huggingface_hub import constants, hf_hub_download

        from zimage.checkpoint import downloads

        described = {}
        for name in names:
            with self._explained(name):
                if self.local_files_only or constants.HF_HUB_OFFLINE:
                    raise ConnectionError("downloads are turned off")
                if file := downloads.look_up(self.repository, name, self.revision, self._cache, self.token):
                    described[name] = file
        self._announce(names, sum(file.size - file.bytes_on_disk for file in described.values()))
        paths = {}
        for name in names:
            with self._explained(name):
                if name in described:
                    downloads.fetch_if_large(described[name])
                options: dict[str, Any] = {"revision": self.revision, "cache_dir": self._cache, "token": self.token}
                paths[name] = self._pinned(Path(hf_hub_download(self.repository, name, **options)), name)
        return paths

    def _pinned(self, path: Path, name: str) -> Path:
        self.revision = path.parents[name.count("/")].name
        return path

    def _announce(self, names: list[str], size: int) -> None:
        if size >= 1e5:
            amount = f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
            tell(f"Downloading {amount} from {self.repository}: {', '.join(names)}")

    @contextlib.contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        from zimage.checkpoint.downloads import is_disk_error

        try:
            yield
        except Exception as error:  # The HTTP client's errors share no base class across the hub library's releases.
            cause = (str(error).strip() or type(error).__name__).splitlines()[0]
            if is_disk_error(error):
                way_out = f"make room in {self._cache}, or set HF_HOME to a folder that you can write to"
            elif name.startswith("tokenizer/"):
                way_out = (
                    "single files hold no tokenizer, so its few MB are fetched once; or name a folder with `tokenizer`"
                )
            else:
                way_out = "check the name and the network and try again, or name a local folder with `model`"
            raise CheckpointError(
                f"cannot get {name} of {self.repository} from the Hugging Face hub ({cause}); {way_out}. "
                "`model=demo` needs no download"
            ) from error

    def __str__(self) -> str:
        return self.repository


def _is_absent(error: BaseException | None) -> bool:
    """Returns whether the model lacks the file. A mirror's 404 does not say what is missing, so any 404 counts."""
    from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

    from zimage.checkpoint.downloads import status_of

    if error is None or isinstance(error, RepositoryNotFoundError | RevisionNotFoundError):
        return False
    return status_of(error) == 404 or _is_absent(error.__cause__)


def open_repository(model: str | Path, **hub_options: Any) -> Repository:
    if model == "demo":
        return Folder(files.shipped("models") / "demo")
    path = home_expanded(model)
    if path.is_dir():
        return Folder(path.absolute())
    if path.exists():
        raise CheckpointError(
            f"the model {model} is a file, not a folder; name it with `diffusion_model`, `llm` or `vae`"
        )
    if isinstance(model, str) and HUB_ID.fullmatch(model):
        return Hub(model, **hub_options)
    raise CheckpointError(f"the model {model} is not a folder, a hub id such as Tongyi-MAI/Z-Image-Turbo, or demo")


def read_json(path: Path | None) -> dict[str, Any]:
    """Returns a JSON object; an empty one for no file."""
    try:
        settings = json.loads(path.read_bytes()) if path else {}
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot read {path} as JSON ({error}); download it again") from error
    if not isinstance(settings, dict):
        raise CheckpointError(f"{path} holds no JSON object; download it again")
    return settings
