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
from pathlib import Path

from zimage import files
from zimage.errors import InputError
from zimage.pictures.metadata import Record
from zimage.request.seeds import SEED, random_seed

SEED_FILE = ".zimage-batch.json"
SLUG_CHARACTERS = 40
KEY_DIGITS = 12


class BatchFolder:
    def __init__(self, path: Path, suffix: str) -> None:
        self.path, self.suffix = path, suffix
        self.started = time.time()
        with files.writing(path):
            path.mkdir(parents=True, exist_ok=True)
            self.done = {file.stem[-KEY_DIGITS:]: file.name for file in path.glob(f"*{suffix}")}
            files.try_writing(path / SEED_FILE, exact=False)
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

    def place(self, number: int, record: Record) -> tuple[Path, bool]:
        """Returns where this picture goes or already is, and whether it is there. Equal rows each get their own."""
        settings = json.dumps({key: value for key, value in record.items() if key != "dtype"}, sort_keys=True)
        digest = hashlib.sha256(settings.encode()).hexdigest()
        self.seen[digest] += 1
        key = hashlib.sha256(f"{digest}{self.seen[digest]}".encode()).hexdigest()[:KEY_DIGITS]
        name = "-".join(filter(None, [f"{number:05}", _slug(record["prompt"]), key])) + self.suffix
        return self.path / self.done.get(key, name), key in self.done

    def remove_drafts(self) -> None:
        """Removes the hidden drafts that a killed run left."""
        for draft in self.path.glob(files.DRAFTS):
            with contextlib.suppress(OSError):
                if draft.stat().st_mtime < self.started:
                    draft.unlink()


def _slug(prompt: str) -> str:
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", prompt[:200]).lower())
    return "-".join(words)[:SLUG_CHARACTERS].strip("-")
