"""A folder that a file of prompts is drawn into. A picture's name says that it is done.

docs/batches.md has the format.
"""

import contextlib
import functools
import hashlib
import json
import re
import time
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from zimage import files
from zimage.errors import InputError
from zimage.pictures.encoding import SUFFIXES, Encoding
from zimage.pictures.metadata import MODEL_FILES, Record
from zimage.request.seeds import SEED, random_seed

SEED_FILE = ".zimage-batch.json"
NAMES_FILE = ".zimage-batch.names"
LOCK_FILE = ".zimage-batch.lock"
SLUG_CHARACTERS = 40
KEY_DIGITS = 12
# These change only how a picture is rounded, so a batch resumes on another machine.
ROUNDING_KEYS = ("dtype", "activations")


@contextlib.contextmanager
def holding(path: Path, suffix: str, named_by_prompt: bool) -> Iterator["BatchFolder"]:
    """Gives the folder to one command at a time. The system frees the lock of one that is killed."""
    from filelock import FileLock, Timeout

    lock = FileLock(path.absolute() / LOCK_FILE, timeout=0)
    with files.writing(path):
        path.mkdir(parents=True, exist_ok=True)
        files.try_writing(path / SEED_FILE, exact=False)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"{path} is in use by another command; wait for it, or name another folder") from None
    try:
        yield BatchFolder(path, suffix, named_by_prompt)
    finally:
        lock.release()


class BatchFolder:
    def __init__(self, path: Path, suffix: str, named_by_prompt: bool = True) -> None:
        self.path, self.suffix, self.named_by_prompt = path, suffix, named_by_prompt
        self.found = {file.stem[-KEY_DIGITS:]: file for file in path.glob(f"*{suffix}")}
        self.started = time.time()
        self.seen: Counter[str] = Counter()
        lines = (path / NAMES_FILE).read_text("utf-8", "replace").split("\n") if (path / NAMES_FILE).exists() else []
        self.named = {name: key for key, _, name in (line.partition("/") for line in lines)}
        """The key of each picture whose row named it. The last line for a name counts."""
        self.taken: set[str] = set()
        self.outdated: list[Path] = []

    def first_seed(self) -> int:
        """Returns a random seed, but the same each time, so that a command without one resumes."""
        path = self.path / SEED_FILE
        with files.writing(path):
            if not path.exists():
                files.write_atomically(path, json.dumps({"version": 1, "seed": random_seed()}).encode())
        try:
            return SEED.check("its seed", json.loads(path.read_bytes())["seed"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} cannot be read ({error}); give the first picture's seed with `seed`") from None

    def place(self, number: int, record: Record, first_seed: int | None, version_1: Record) -> tuple[Path, bool]:
        """Returns where this picture goes or already is, and whether it is there.

        A row with no seed of its own is known by the batch's `first_seed`, so that it may move.
        """
        key, old_key = self._key(_content(record, first_seed)), self._key(version_1)
        slug = _slug(record["prompt"]) if self.named_by_prompt else ""
        name = "-".join(filter(None, [f"{number:05}", slug, key])) + self.suffix
        path = self.found.get(key) or self.found.get(old_key) or self.path / name
        return path, _has_picture(path)

    def place_named(self, name: str, record: Record, first_seed: int | None) -> tuple[Path, bool, Callable[[], None]]:
        """Returns the same for a row that names its file, and what to call once that is saved."""
        suffix = Path(name).suffix.lower()
        if suffix in SUFFIXES and Encoding(suffix).container != Encoding(self.suffix).container:
            raise InputError(f"{name} is not a {self.suffix} file like the others; give them all one ending")
        path = self.path / (name if suffix in SUFFIXES else name + self.suffix)
        if path.name.casefold() in self.taken:
            raise InputError(f"an earlier row also has the filename {path.name}; give each its own")
        self.taken.add(path.name.casefold())
        key = self._key(_content(record, first_seed) | {"filename": path.name})
        if _has_picture(path) and path.name not in self.named:
            raise InputError(f"{path} was not drawn by this batch, and would be replaced; move it, or change the name")
        done = _has_picture(path) and self.named[path.name] == key
        if not done:
            self.outdated.append(path)
        return path, done, functools.partial(self._note, {path.name: key})

    def set_aside_outdated(self) -> None:
        """Frees the names that will be drawn. A picture whose row has changed is kept, under a longer name."""
        with files.writing(self.path):
            for path in filter(_has_picture, self.outdated):
                path.rename(path.with_stem(f"{path.stem}-was-{files.file_hash(path)[:6]}"))
        if self.outdated:
            self._note(dict.fromkeys((path.name for path in self.outdated), ""))

    def _note(self, keys: dict[str, str]) -> None:
        with files.writing(self.path), (self.path / NAMES_FILE).open("a", encoding="utf-8") as file:
            file.writelines(f"\n{key}/{name}" for name, key in keys.items())

    def remove_drafts(self) -> None:
        """Removes the hidden drafts that a killed run left."""
        for draft in self.path.glob(files.DRAFTS):
            with contextlib.suppress(OSError):
                if draft.stat().st_mtime < self.started:
                    draft.unlink()

    def _key(self, record: Record) -> str:
        """Equal rows each get their own."""
        settings = json.dumps({key: value for key, value in record.items() if key not in ROUNDING_KEYS}, sort_keys=True)
        digest = hashlib.sha256(settings.encode()).hexdigest()
        self.seen[digest] += 1
        return hashlib.sha256(f"{digest}{self.seen[digest]}".encode()).hexdigest()[:KEY_DIGITS]


def _content(record: Record, first_seed: int | None) -> Record:
    content = {key: value for key, value in record.items() if key not in ("model", *MODEL_FILES)}
    content["loras"] = [(lora["sha256"], lora["strength"]) for lora in record.get("loras", [])]
    return content if first_seed is None else content | {"seed": f"from {first_seed}"}


def _has_picture(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def shows_prompt(picture: Path) -> bool:
    return bool(re.fullmatch(rf"\d+-.+-[0-9a-f]{{{KEY_DIGITS}}}", picture.stem))


def _slug(prompt: str) -> str:
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", prompt[:200]).lower())
    return "-".join(words)[:SLUG_CHARACTERS].strip("-")
