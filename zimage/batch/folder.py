"""A folder that a file of prompts is drawn into. The names of its pictures are all that says what is done.

docs/batches.md has the format.
"""

import contextlib
import hashlib
import json
import re
import time
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from zimage import files
from zimage.errors import InputError
from zimage.pictures.metadata import MODEL_FILES, Record
from zimage.request.seeds import SEED, random_seed

SEED_FILE = ".zimage-batch.json"
LOCK_FILE = ".zimage-batch.lock"
SLUG_CHARACTERS = 40
KEY_DIGITS = 12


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
        content = {key: value for key, value in record.items() if key not in ("model", *MODEL_FILES)}
        content["loras"] = [(lora["sha256"], lora["strength"]) for lora in record.get("loras", [])]
        if first_seed is not None:
            content["seed"] = f"from {first_seed}"
        key, old_key = self._key(content), self._key(version_1)
        slug = _slug(record["prompt"]) if self.named_by_prompt else ""
        name = "-".join(filter(None, [f"{number:05}", slug, key])) + self.suffix
        path = self.found.get(key) or self.found.get(old_key) or self.path / name
        return path, path.is_file() and path.stat().st_size > 0

    def remove_drafts(self) -> None:
        """Removes the hidden drafts that a killed run left."""
        for draft in self.path.glob(files.DRAFTS):
            with contextlib.suppress(OSError):
                if draft.stat().st_mtime < self.started:
                    draft.unlink()

    def _key(self, record: Record) -> str:
        """Equal rows each get their own."""
        settings = json.dumps({key: value for key, value in record.items() if key != "dtype"}, sort_keys=True)
        digest = hashlib.sha256(settings.encode()).hexdigest()
        self.seen[digest] += 1
        return hashlib.sha256(f"{digest}{self.seen[digest]}".encode()).hexdigest()[:KEY_DIGITS]


def shows_prompt(picture: Path) -> bool:
    return picture.stem.count("-") > 1


def _slug(prompt: str) -> str:
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", prompt[:200]).lower())
    return "-".join(words)[:SLUG_CHARACTERS].strip("-")
