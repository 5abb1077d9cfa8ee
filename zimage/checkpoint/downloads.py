"""Downloads a large file into the Hugging Face cache, so that it resumes after a cut or a kill.

huggingface_hub deletes its partial file when a download fails. So the bytes are fetched here, with its HTTP client and
into its cache layout. `hf_hub_download` then finds them there, and does the rest.
"""

import contextlib
import errno
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.file_download import are_symlinks_supported
from huggingface_hub.utils import WeakFileLock, build_hf_headers, hf_raise_for_status, tqdm

from zimage.errors import CheckpointError
from zimage.files import file_hash, reading

# A smaller file is left to huggingface_hub, since fetching it again costs little.
MIN_RESUMED_BYTES = 1 << 20
# The pauses before the retries of a request. They start again whenever a download makes progress.
RETRY_SECONDS = (1, 2, 4, 8)
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)
SHA256 = re.compile("[0-9a-f]{64}")
PLAIN_NAME = re.compile(r"[\w-]+", re.ASCII)


@dataclass(frozen=True)
class HubFile:
    repository: str
    name: str
    commit: str
    etag: str
    """It names the file's content. For a large file on the hub, it is the SHA-256."""
    size: int
    cache: Path
    token: str | bool | None

    @property
    def folder(self) -> Path:
        return self.cache / f"models--{self.repository.replace('/', '--')}"

    @property
    def blob(self) -> Path:
        return self.folder / "blobs" / self.etag

    @property
    def partial(self) -> Path:
        return self.blob.with_suffix(".incomplete")

    @property
    def bytes_on_disk(self) -> int:
        return self.partial.stat().st_size if self.partial.exists() else 0


def look_up(repository: str, name: str, revision: str | None, cache: Path, token: str | bool | None) -> HubFile | None:
    """Returns None if the hub refuses the file or does not describe it. `hf_hub_download` then gives the reason."""
    url = hf_hub_url(repository, name, revision=revision)
    pauses = list(RETRY_SECONDS)
    while True:
        try:
            found = get_hf_file_metadata(url, token=token, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            break
        except Exception as error:
            if _is_refusal(error):
                return None
            if _is_offline(error) or not pauses:
                raise
            time.sleep(pauses.pop(0))
    commit, etag = found.commit_hash or "", found.etag or ""
    # Both become file names in the cache.
    if not (PLAIN_NAME.fullmatch(commit) and PLAIN_NAME.fullmatch(etag) and found.size):
        return None
    return HubFile(repository, name, commit, etag, found.size, cache, token)


def fetch_if_large(file: HubFile) -> None:
    """Puts the whole, verified file in the cache. After a failure, the next call continues where this one stopped."""
    if file.size < MIN_RESUMED_BYTES:
        return
    lock = file.cache / ".locks" / file.folder.name / f"{file.etag}.lock"
    snapshot = file.folder / "snapshots" / file.commit / file.name
    for path in (lock, file.blob, snapshot):
        path.parent.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):
        if file.blob.exists() or snapshot.exists() or _link_from_another_model(file):
            return
        _download_and_verify(file)
        # Without symbolic links, as on most Windows machines, the cache keeps the file itself in the snapshot.
        file.partial.replace(file.blob if are_symlinks_supported(file.cache) else snapshot)


def verify_cached(path: Path, unless_written_after: float) -> None:
    """The cache names a large file by its SHA-256, so damage can be found with no network. Other files pass."""
    blob = path.resolve()
    with reading(path):
        # A file that has just been downloaded was verified then.
        is_due = SHA256.fullmatch(blob.name) and blob.stat().st_mtime <= unless_written_after
        if is_due and file_hash(blob) != blob.name:
            raise CheckpointError(f"{path} does not match the hub's checksum; delete {blob}, and download it again")


def _link_from_another_model(file: HubFile) -> bool:
    """Models often share a text encoder or a VAE. Returns whether the cache already had this file for another."""
    if SHA256.fullmatch(file.etag):
        for same in file.cache.glob(f"models--*/blobs/{file.etag}"):
            with contextlib.suppress(OSError):
                os.link(same.resolve(), file.blob)
                return True
    return False


def _download_and_verify(file: HubFile) -> None:
    """If the bytes that an earlier run left turn out to be wrong, it starts again from the beginning."""
    is_resumed = file.bytes_on_disk > 0
    _download_with_retries(file)
    has_right_size = file.bytes_on_disk == file.size
    if has_right_size and (not SHA256.fullmatch(file.etag) or file_hash(file.partial) == file.etag):
        return
    file.partial.unlink()
    if not is_resumed:
        raise CheckpointError("what arrived does not match the hub's checksum, so it was discarded")
    _download_and_verify(file)


def _download_with_retries(file: HubFile) -> None:
    pauses, furthest = list(RETRY_SECONDS), file.bytes_on_disk
    while file.bytes_on_disk < file.size:
        try:
            _download_the_rest(file)
        except Exception as error:  # The HTTP client, and so the class of its errors, depends on the hub's release.
            if file.bytes_on_disk > furthest:
                pauses, furthest = list(RETRY_SECONDS), file.bytes_on_disk
            if _is_refusal(error) or is_disk_error(error) or not pauses:
                raise
            time.sleep(pauses.pop(0))


def _download_the_rest(file: HubFile) -> None:
    start = file.bytes_on_disk
    headers = build_hf_headers(token=file.token) | {"Accept-Encoding": "identity"}
    if start:
        headers["Range"] = f"bytes={start}-"
    # Each request starts at the hub, since the signed address that it redirects to expires.
    with _get(hf_hub_url(file.repository, file.name, revision=file.commit), headers) as (response, chunks):
        hf_raise_for_status(response)
        if response.status_code != 206:  # The server sends the whole file.
            start = 0
        with (
            file.partial.open("ab" if start else "wb") as partial,
            tqdm(desc=file.name, initial=start, total=file.size, unit="B", unit_scale=True, disable=None) as bar,
        ):
            for chunk in chunks:
                partial.write(chunk)
                bar.update(len(chunk))
    if file.bytes_on_disk < file.size:
        raise ConnectionError(f"the download stopped after {file.bytes_on_disk:,} of {file.size:,} bytes")


@contextlib.contextmanager
def _get(url: str, headers: dict[str, str]) -> Iterator[tuple[Any, Iterator[bytes]]]:
    """Yields the response and its body. Both clients drop the token when a redirect leads to another host."""
    client: Any = get_session()
    options = {"headers": headers, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
    if callable(client.stream):  # huggingface_hub uses httpx from version 1 on, and requests before that.
        with client.stream("GET", url, follow_redirects=True, **options) as response:
            yield response, response.iter_bytes()
    else:
        with client.get(url, stream=True, **options) as response:
            yield response, response.iter_content(1 << 16)


def status_of(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _is_refusal(error: Exception) -> bool:
    """Returns whether the server said no, so that asking again is pointless. A timeout or a rate limit may pass."""
    status = status_of(error)
    return status is not None and 400 <= status < 500 and status not in (408, 429)


def _is_offline(error: Exception) -> bool:
    return type(error).__name__ in ("ConnectError", "ConnectTimeout", "ConnectionError", "ProxyError")


def is_disk_error(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in DISK_ERRORS
