"""A prompt's token ids."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from zimage.checkpoint.sources import Repository
from zimage.checkpoint.tokenizer import gguf_vocabulary, tokenizer_file
from zimage.checkpoint.tokenizer.tokenizer_process import TokenizerProcess
from zimage.errors import CheckpointError

# A smaller file takes less time to read than another process takes to start.
SLOW_FILE_BYTES = 1 << 20


class Tokenizer:
    def __init__(self, path: Path, gguf_metadata: dict[str, Any] | None = None) -> None:
        self.path, self.gguf_metadata = path, gguf_metadata
        self.process: TokenizerProcess | None = None

    def __call__(self, prompt: str) -> list[int]:
        # If the process has failed, the file is read here, which reports any error.
        return (self.process and self.process.tokenize(prompt)) or self._tokenize(prompt)

    def prepare(self) -> None:
        """Starts to read a large file in another process, which then tokenizes every prompt."""
        is_unread = not (self.gguf_metadata or self.process or "_tokenize" in vars(self))
        if is_unread and self.path.stat().st_size > SLOW_FILE_BYTES:
            self.process = TokenizerProcess(self.path)

    @functools.cached_property
    def _tokenize(self) -> Callable[[str], list[int]]:
        try:
            if self.gguf_metadata:
                return tokenizer_file.chat_encoder(gguf_vocabulary.make_tokenizer(self.gguf_metadata))
            return tokenizer_file.read_tokenizer(self.path)
        except Exception as error:  # The tokenizers package raises plain Exceptions.
            raise CheckpointError(
                f"cannot read the tokenizer {self.path} ({error}); download it again, or use `tokenizer`"
            ) from error


class WordTokenizer:
    """A stand-in for use with random weights. A word counts as one token, and the chat template as 8."""

    def __call__(self, prompt: str) -> list[int]:
        return [0] * 8 + [zlib.crc32(word.encode()) & 0xFFFF for word in prompt.split()]

    def prepare(self) -> None:
        pass


def find_tokenizer(source: Repository, folder: str) -> Path:
    """Returns its tokenizer.json, or the vocab.json of the older layout."""
    whole, vocabulary, *others = (
        str(PurePosixPath(folder, name))
        for name in ("tokenizer.json", "vocab.json", "merges.txt", "tokenizer_config.json")
    )
    path = source.first(whole, vocabulary)
    if path is None:
        raise CheckpointError(f"{source} has no {whole}; name a folder that has one with `tokenizer`")
    if path.name == "vocab.json":
        source.all(others)
    return path
