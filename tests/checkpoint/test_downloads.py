"""Large files resume. As on the real hub, the stand-in redirects to a second host, which stores the bytes."""

import contextlib
import errno
import hashlib
import os
import random
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from hub_client import use_stand_in
from huggingface_hub import constants, file_download, scan_cache_dir
from serving import until
from tiny import ROOT

from zimage.checkpoint import downloads
from zimage.checkpoint.sources import Hub
from zimage.errors import CheckpointError

MIB = 1 << 20
MODEL, SHARD, COMMIT = "some/model", "transformer/shard.safetensors", "a" * 40
DATA = random.Random(0).randbytes(3 * MIB)
CUT = 5 * MIB // 2


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`script` says what the storage does with each request in turn. After that it behaves."""
    state = SimpleNamespace(script=[], ranges=[], tokens=set(), cache=tmp_path / "home/hub", stalled=threading.Event())
    state.etag = hashlib.sha256(DATA).hexdigest()

    class Handler(BaseHTTPRequestHandler):
        def answer(self, status, headers):
            self.send_response(status)
            for name, value in ({"Content-Length": 0} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()

        def log_message(self, *_):
            pass

    class Front(Handler):
        def do_GET(self):
            state.tokens.add(("hub", self.headers["Authorization"]))
            described = {"X-Repo-Commit": COMMIT, "X-Linked-Etag": f'"{state.etag}"', "X-Linked-Size": len(DATA)}
            self.answer(302, described | {"Location": f"http://localhost:{storage.server_port}/signed"})

        do_HEAD = do_GET

    class Storage(Handler):
        def do_GET(self):
            state.tokens.add(("storage", self.headers["Authorization"]))
            state.ranges.append(wanted := self.headers["Range"])
            action = state.script.pop(0) if state.script else None
            if isinstance(action, int):
                return self.answer(action, {})
            start = int(wanted[6:-1]) if wanted and action != "ignore the range" else 0
            self.answer(206 if start else 200, {"Content-Length": len(DATA) - start})
            data = DATA[::-1] if action == "corrupt" else DATA
            with contextlib.suppress(ConnectionError):  # The client may have left.
                self.wfile.write(data[start : CUT if action in ("cut", "stall") else None])
            if action == "stall":
                state.stalled.wait(120)

    front, storage = (ThreadingHTTPServer(("127.0.0.1", 0), handler) for handler in (Front, Storage))
    for server in (front, storage):
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    state.url = f"http://127.0.0.1:{front.server_port}"
    use_stand_in(monkeypatch, state.url, state.cache)
    yield state
    state.stalled.set()
    for server in (front, storage):
        server.shutdown()
        server.server_close()


def fetch(model=MODEL, **options):
    return Hub(model, **options).all([SHARD])[0]


def cut_short(hub):
    hub.script += ["cut", 503, 503]
    with pytest.raises(CheckpointError, match=f"cannot get {SHARD}"):
        fetch()
    hub.ranges.clear()


def stored_bytes(hub):
    return sum(path.stat().st_size for path in hub.cache.rglob("*") if path.is_file() and not path.is_symlink())


def test_a_later_run_asks_only_for_the_rest_and_fills_the_usual_cache(hub, capsys):
    cut_short(hub)
    path = fetch()
    assert (path.read_bytes() == DATA, hub.ranges) == (True, [f"bytes={CUT}-"])
    assert "Downloading 0.5 MB" in capsys.readouterr().err
    assert hub.tokens == {("hub", "Bearer secret"), ("storage", None)}
    [model] = scan_cache_dir(hub.cache).repos
    assert [file.file_path for file in model.refs["main"].files] == [path]
    assert fetch(local_files_only=True) == fetch(revision=COMMIT, local_files_only=True) == path


def test_a_cut_is_survived_within_one_run(hub):
    hub.script += [429, "cut", 503]
    assert (fetch().read_bytes() == DATA, hub.ranges[-1]) == (True, f"bytes={CUT}-")


def test_a_killed_process_is_resumed(hub):
    hub.script.append("stall")
    program = f"from zimage.checkpoint.sources import Hub; Hub({MODEL!r}).all([{SHARD!r}])"
    variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    variables |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(hub.cache.parent), "HF_HUB_DISABLE_TELEMETRY": "1"}
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, env=variables) as process:
        try:
            until(lambda: any(path.stat().st_size > 2 * MIB for path in hub.cache.glob("*/blobs/*.incomplete")))
        finally:
            process.kill()
    assert fetch().read_bytes() == DATA
    assert int(hub.ranges[-1][6:-1]) > 2 * MIB


@pytest.mark.parametrize(("action", "requests"), [("ignore the range", 1), ("corrupt", 2)])
def test_a_resume_that_goes_wrong_starts_again(hub, action, requests):
    cut_short(hub)
    hub.script.append(action)
    assert (fetch().read_bytes() == DATA, len(hub.ranges)) == (True, requests)


def test_wrong_bytes_never_enter_the_cache(hub):
    hub.script.append("corrupt")
    with pytest.raises(CheckpointError, match="does not match the hub's checksum"):
        fetch()
    assert stored_bytes(hub) < MIB


def test_a_mirror_with_no_checksums_resumes_too(hub):
    hub.etag = "5f3a-300000"
    cut_short(hub)
    assert (fetch().read_bytes() == DATA, hub.ranges) == (True, [f"bytes={CUT}-"])


def test_a_file_that_another_model_has_is_not_downloaded_again(hub):
    fetch()
    assert (fetch("some/other").read_bytes() == DATA, len(hub.ranges)) == (True, 1)


def test_without_symbolic_links_the_file_is_stored_once(hub, monkeypatch):
    for module in (downloads, file_download):
        monkeypatch.setattr(module, "are_symlinks_supported", lambda _: False)
    path = fetch()
    assert (path.read_bytes() == DATA, path.is_symlink(), stored_bytes(hub) // MIB) == (True, False, 3)
    assert fetch(local_files_only=True) == path


def test_a_full_disk_is_named_and_not_retried(hub, monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(downloads, "tqdm", full)
    with pytest.raises(CheckpointError, match=r"No space left.*make room in"):
        fetch()
    assert len(hub.ranges) == 1


def test_offline_nothing_is_asked(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match="downloads are turned off"):
        fetch()
    assert hub.tokens == set()
