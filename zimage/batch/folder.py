"""A folder that a file of prompts is drawn into. The names of its pictures are all that says what is done.

docs/batches.md has the format.
"""

import contextlib
import hashlib
import json
import random
import re
import time
import unicodedata
from collections import Counter
from pathlib import Path

from zimage import files
from zimage.errors import InputError
from zimage.pictures.metadata import Record
from zimage.pictures.saving import try_writing, unwritable
from zimage.request.request import LARGEST_SEED, check_range

SEED_FILE = ".zimage-batch.json"
SLUG_CHARACTERS = 40
KEY_DIGITS = 12


class BatchFolder:
    def __init__(self, path: Path, suffix: str) -> None:
        self.path, self.suffix, self.started = path, suffix, time.time()
        with unwritable(path):
            path.mkdir(parents=True, exist_ok=True)
            self.done = {file.stem[-KEY_DIGITS:]: file.name for file in path.glob(f"*{suffix}")}
        try_writing(path / SEED_FILE, exact=False, named=path)
        self.seen: Counter[str] = Counter()

    def first_seed(self) -> int:
        """Random, but the same each time, so that a command without --seed goes on where it stopped."""
        path = self.path / SEED_FILE
        with unwritable(path):
            if not path.exists():
                files.write_atomically(path, json.dumps({"version": 1, "seed": random.getrandbits(32)}).encode())
        try:
            seed = json.loads(path.read_bytes())["seed"]
            check_range("seed", seed, 0, LARGEST_SEED, "it has been edited")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} cannot be read ({error}); give the first picture's seed with --seed") from None
        return int(seed)

    def place(self, number: int, record: Record) -> tuple[Path, bool]:
        """Where this picture goes or already is, and whether it is there. Equal rows each get their own."""
        settings = json.dumps({key: value for key, value in record.items() if key != "dtype"}, sort_keys=True)
        digest = hashlib.sha256(settings.encode()).hexdigest()
        self.seen[digest] += 1
        key = hashlib.sha256(f"{digest}{self.seen[digest]}".encode()).hexdigest()[:KEY_DIGITS]
        name = "-".join(filter(None, [f"{number:05}", _slug(record["prompt"]), key])) + self.suffix
        return self.path / self.done.get(key, name), key in self.done

    def sweep(self) -> None:
        """Removes the hidden drafts that a killed run left."""
        for draft in self.path.glob(files.DRAFTS):
            with contextlib.suppress(OSError):
                if draft.stat().st_mtime < self.started:
                    draft.unlink()


def _slug(prompt: str) -> str:
    return "-".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", prompt[:200]).lower()))[
        :SLUG_CHARACTERS
    ].strip("-")
