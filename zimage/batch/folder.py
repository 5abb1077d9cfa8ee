"""A folder that a file of prompts is drawn into. A picture's name says that it is done.

docs/batches.md has the format.
"""

import contextlib
import functools
import hashlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from zimage import files
from zimage.batch.rows import with_suffix
from zimage.errors import InputError
from zimage.pictures.metadata import MODEL_FILES, Record
from zimage.request.request import Request
from zimage.request.seeds import SEED, random_seed

SEED_FILE = ".zimage-batch.json"
NAMES_FILE = ".zimage-batch.names"
LOCK_FILE = ".zimage-batch.lock"
SLUG_CHARACTERS = 40
KEY_DIGITS = 12
NUMBERED_NAME = re.compile(rf"\d+-(?P<prompt>.+-)?[0-9a-f]{{{KEY_DIGITS}}}\.\w+")
# These change only how a picture is rounded, so a batch resumes on another machine.
ROUNDING_KEYS = ("dtype", "activations")


@contextlib.contextmanager
def holding(path: Path, suffix: str, named_by_prompt: bool) -> Iterator["BatchFolder"]:
    """Gives the folder to one command at a time. If that command is killed, the system releases its lock."""
    from filelock import FileLock, Timeout

    lock = FileLock(path.absolute() / LOCK_FILE, timeout=0)
    with files.writing(path):
        path.mkdir(parents=True, exist_ok=True)
        files.try_writing(path / SEED_FILE, exact=False)
        files.remove_abandoned_drafts(path)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"{path} is in use by another command; wait for it, or name another folder") from None
    try:
        yield BatchFolder(path, suffix, named_by_prompt)
    finally:
        lock.release()


class Keys:
    """A key stands for everything that decides a picture. Equal rows each get their own."""

    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()

    def next_for(self, record: Record) -> str:
        settings = json.dumps({key: value for key, value in record.items() if key not in ROUNDING_KEYS}, sort_keys=True)
        digest = hashlib.sha256(settings.encode()).hexdigest()
        self._seen[digest] += 1
        return hashlib.sha256(f"{digest}{self._seen[digest]}".encode()).hexdigest()[:KEY_DIGITS]


class BatchFolder:
    def __init__(self, path: Path, suffix: str, named_by_prompt: bool = True) -> None:
        self.path, self.suffix, self.named_by_prompt = path, suffix, named_by_prompt
        self.found = {file.stem[-KEY_DIGITS:]: file for file in path.glob(f"*{suffix}")}
        """The folder's pictures, by the key that ends their names."""
        lines = (path / NAMES_FILE).read_text("utf-8", "replace").split("\n") if (path / NAMES_FILE).exists() else []
        self.named = {name: key for key, _, name in (line.partition("/") for line in lines if line)}
        """The key of each picture whose row named it. The last line for a name counts."""
        self._keys = Keys()
        self._taken: set[str] = set()
        self._outdated: list[Path] = []

    def first_seed(self) -> int:
        """Returns a random seed, but the same each time, so that a command without one resumes."""
        path = self.path / SEED_FILE
        with files.writing(path):
            if not path.exists():
                files.write_atomically(path, json.dumps({"version": 1, "seed": random_seed()}).encode())
        return read_seed(path)

    def place(
        self, number: int, record: Record, first_seed: int | None, earlier: Path | None = None
    ) -> tuple[Path, bool]:
        """Returns where this picture goes or already is, and whether it is there.

        A row with no seed of its own is known by the batch's `first_seed`, so that it may move within its file.
        `earlier` is the picture that format version 1 drew for the row.
        """
        key = self._keys.next_for(_content(record, first_seed))
        slug = _slug(record["prompt"]) if self.named_by_prompt else ""
        name = "-".join(filter(None, [f"{number:05}", slug, key])) + self.suffix
        path = self.found.get(key) or earlier or self.path / name
        return path, has_picture(path)

    def place_named(self, name: str, record: Record, first_seed: int | None) -> tuple[Path, bool, Callable[[], None]]:
        """Like `place`, for a row that names its file. It also returns a function to call once the file is saved."""
        path = self.path / with_suffix(name, self.suffix)
        if path.name.casefold() in self._taken:
            raise InputError(f"an earlier row also has the filename {path.name}; give each its own")
        self._taken.add(path.name.casefold())
        key = self._keys.next_for(_content(record, first_seed) | {"filename": path.name})
        if has_picture(path) and path.name not in self.named:
            raise InputError(f"{path} was not drawn by this batch, and would be replaced; move it, or change the name")
        done = has_picture(path) and self.named[path.name] == key
        if not done:
            self._outdated.append(path)
        return path, done, functools.partial(self._note, {path.name: key})

    def has(self, record: Record, first_seed: int | None, name: str | None, keys: Keys) -> bool:
        """Returns whether this picture was drawn here, and gives it no place. `keys` counts the equal rows."""
        if not name:
            return keys.next_for(_content(record, first_seed)) in self.found
        filename = with_suffix(name, self.suffix)
        return self.named.get(filename) == keys.next_for(_content(record, first_seed) | {"filename": filename})

    def is_own_name(self, name: str) -> bool:
        """Returns whether a batch in this folder gave a picture this name."""
        return name in self.named or bool(NUMBERED_NAME.fullmatch(name))

    def set_aside_outdated(self) -> dict[str, str]:
        """Frees the names that will be drawn. Returns the new name of each picture that was in the way."""
        with files.writing(self.path):
            renamed = {path.name: set_aside(path).name for path in self._outdated if has_picture(path)}
        if self._outdated:
            self._note({path.name: "" for path in self._outdated})
        return renamed

    def _note(self, keys: dict[str, str]) -> None:
        with files.writing(self.path), (self.path / NAMES_FILE).open("a", encoding="utf-8") as file:
            file.writelines(f"\n{key}/{name}" for name, key in keys.items())
        self.named |= keys


def read_seed(path: Path) -> int:
    try:
        return SEED.check("its seed", json.loads(path.read_bytes())["seed"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} cannot be read ({error}); give the first picture's seed with `seed`") from None


def with_wildcards(record: Record, unexpanded: Request) -> Record:
    """Returns the record from which the key of a row with wildcards is made.

    What they pick follows from the seed, which changes when the row moves. So the key has them in the place of that.
    """
    own_loras = sum(lora.strength != 0 for lora in unexpanded.loras or ())
    prompts = [unexpanded.prompt, unexpanded.negative_prompt]
    return record | {"wildcards": prompts, "loras": record.get("loras", [])[:own_loras]}


def set_aside(path: Path) -> Path:
    """Keeps a file under a longer name, so that a new one can take its place."""
    return files.move_without_replacing(path, path.with_stem(f"{path.stem}-was-{files.file_hash(path)[:6]}"))


def _content(record: Record, first_seed: int | None) -> Record:
    content = {key: value for key, value in record.items() if key not in ("model", *MODEL_FILES)}
    if "wildcards" in content:
        del content["prompt"], content["negative_prompt"]
    content["loras"] = [(lora["sha256"], lora["strength"]) for lora in record.get("loras", [])]
    return content if first_seed is None else content | {"seed": f"from {first_seed}"}


def has_picture(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def shows_prompt(picture: Path) -> bool:
    match = NUMBERED_NAME.fullmatch(picture.name)
    return bool(match and match["prompt"])


def _slug(prompt: str) -> str:
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", prompt[:200]).lower())
    return "-".join(words)[:SLUG_CHARACTERS].strip("-")
