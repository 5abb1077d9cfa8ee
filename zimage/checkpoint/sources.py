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
        """Files that the model must have, fetched if need be."""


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
        # Anything else but None is the cache's note that the hub has no such file.
        for name in (name for name, path in cached.items() if path is None):
            with self._explained(name):
                try:
                    self._announce([name])
                    return self._download(name)
                except Exception as error:
                    if not _is_absent(error):
                        raise
        return None

    def all(self, names: list[str]) -> list[Path]:
        paths = {name: self._cached(name) for name in names}
        if missing := [name for name, path in paths.items() if not isinstance(path, Path)]:
            with self._explained(missing[0]):
                self._announce(missing)
        for name in missing:
            with self._explained(name):
                paths[name] = self._download(name)
        return [paths[name] for name in names]

    def _cached(self, name: str) -> Any:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.repository, name, self.cache_dir, self.revision)
        return self._pinned(Path(found), name) if isinstance(found, str) else found

    def _download(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        options: dict[str, Any] = {"revision": self.revision, "cache_dir": self.cache_dir, "token": self.token}
        return self._pinned(Path(hf_hub_download(self.repository, name, **options)), name)

    def _pinned(self, path: Path, name: str) -> Path:
        self.revision = path.parents[name.count("/")].name
        return path

    def _announce(self, names: list[str]) -> None:
        """Tells the size, if the hub gives it at once. Any failure but a lack of network is left to the download."""
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

        if self.local_files_only or constants.HF_HUB_OFFLINE:
            raise ConnectionError("downloads are turned off")
        size = 0
        try:
            for name in names:
                url = hf_hub_url(self.repository, name, revision=self.revision)
                size += get_hf_file_metadata(url, self.token, timeout=constants.HF_HUB_ETAG_TIMEOUT).size or 0
        except Exception as error:
            if type(error).__name__ == "ConnectError":
                raise
            return
        if size >= 1e5:
            amount = f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
            tell(f"Downloading {amount} from {self.repository}: {', '.join(names)}")

    @contextlib.contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The HTTP client's errors share no base class across the hub library's releases.
            cause = (str(error).strip() or type(error).__name__).splitlines()[0]
            way_out = (
                "single files hold no tokenizer, so its few MB are fetched once; or name a folder with `tokenizer`"
                if name.startswith("tokenizer/")
                else "check the name and the network, or name a local folder with `model`"
            )
            raise CheckpointError(
                f"cannot get {name} of {self.repository} from the Hugging Face hub ({cause}); {way_out}. "
                "`model=demo` needs no download"
            ) from error

    def __str__(self) -> str:
        return self.repository


def _is_absent(error: BaseException | None) -> bool:
    """A mirror says 404 for a file without the hub's header that tells what is missing."""
    from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

    if error is None or isinstance(error, RepositoryNotFoundError | RevisionNotFoundError):
        return False
    return getattr(getattr(error, "response", None), "status_code", None) == 404 or _is_absent(error.__cause__)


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
