"""Downloads, through the real hub client, from a stand-in hub on this machine."""

import hashlib
import json
import shutil
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hub_client import use_stand_in
from tiny import ROOT, paint, pixels

from zimage import ZImagePipeline
from zimage.cli.defaults import config_file
from zimage.errors import CheckpointError


@pytest.fixture
def hub(folder, reference, tmp_path, monkeypatch):
    served = shutil.copytree(folder, tmp_path / "served")
    shutil.rmtree(served / "text_encoder")
    reference.text_encoder.save_pretrained(served / "text_encoder", max_shard_size="100KB")
    (served / "README.md").write_text("not needed")
    requests = []
    state = SimpleNamespace(commit="a" * 40, failures={}, is_mirror=False)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            revision, _, name = self.path.partition("/resolve/")[2].partition("/")
            requests.append((self.command, name))
            failure = (state.failures.get((self.command, name)) or [None]).pop()
            found = (served / name).is_file() and not failure
            data = (served / name).read_bytes() if found else b""
            self.send_response(failure or (200 if found else 404))
            self.send_header("X-Repo-Commit", state.commit if revision == "main" else revision)
            self.send_header("Content-Length", str(len(data)))
            if found:
                self.send_header("ETag", hashlib.sha256(data).hexdigest())
            elif not (failure or state.is_mirror):
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    use_stand_in(monkeypatch, f"http://127.0.0.1:{server.server_port}", tmp_path / "cache")

    def stop():
        server.shutdown()
        server.server_close()

    yield SimpleNamespace(
        state=state,
        cache=tmp_path / "cache",
        served=served,
        requests=requests,
        stop=stop,
        fetched=lambda: {name for verb, name in requests if verb == "GET"},
    )
    stop()


def flags(files):
    return ["--diffusion-model", files["diffusion_model"], "--llm", files["llm"], "--vae", files["vae"]]


def test_only_what_is_needed_is_downloaded_and_only_once(hub, pipe, capsys):
    assert np.array_equal(paint(ZImagePipeline.from_pretrained().to("cpu")), paint(pipe))
    shards = {str(path.relative_to(hub.served)) for path in hub.served.glob("text_encoder/*.safetensors")}
    assert {"README.md", max(shards)}.isdisjoint(hub.fetched())  # The last shard has only the last layer.
    size = sum((hub.served / name).stat().st_size for name in hub.fetched() if name.endswith(".safetensors"))
    assert f"Downloading {size / 1e6:.1f} MB" in capsys.readouterr().err
    hub.requests.clear()
    ZImagePipeline.from_pretrained().to("cpu")
    assert hub.requests == []


def test_single_files_fetch_only_the_tokenizer(hub, files, zimage):
    assert zimage("generate", "-p", "a cat", "-W", 16, "-H", 16, *flags(files)).code == 0
    assert hub.fetched() == {"tokenizer/tokenizer.json"}


def test_local_parts_touch_no_network(hub, files, zimage):
    result = zimage("generate", "-p", "a cat", "-W", 16, "-H", 16, *flags(files), "--tokenizer", files["tokenizer"])
    assert (result.code, hub.requests) == (0, [])


def test_an_unreachable_hub(hub, files, zimage):
    hub.stop()
    whole, single = zimage("generate", "-p", "a cat"), zimage("generate", "-p", "a cat", *flags(files))
    assert (whole.code, single.code, single.files) == (3, 3, [])
    assert "--model demo" in whole.err
    assert "hold no tokenizer" in single.err
    assert "--tokenizer" in single.err


def test_a_repository_of_something_else(hub, zimage):
    shutil.rmtree(hub.served / "transformer")
    result = zimage("generate", "-p", "a cat", "--model", "some/thing")
    assert "some/thing has no transformer/config.json" in result.err
    assert not any(name.endswith(".safetensors") for name in hub.fetched())


def test_a_download_resumes_on_its_commit_after_the_branch_has_moved(hub):
    name = "vae/diffusion_pytorch_model.safetensors"
    hub.state.failures["GET", name] = [403]
    with pytest.raises(CheckpointError, match=f"cannot get {name}"):
        ZImagePipeline.from_pretrained()
    hub.state.commit = "b" * 40
    assert all("a" * 40 in part.origin for part in ZImagePipeline.from_pretrained().engine._model.checkpoint.parts)


def test_a_rate_limit_and_a_mirror_are_survived(hub):
    hub.state.is_mirror = True
    hub.state.failures["HEAD", "vae/config.json"] = [429]
    assert ZImagePipeline.from_pretrained().engine._model.checkpoint.variant == "turbo"


DRAW = ["generate", "-p", "a cat", "-W", 16, "-H", 16, "--steps", 1, "--seed", 1, "--device", "cpu"]


def test_download_leaves_nothing_to_fetch_and_finds_later_damage(hub, zimage):
    run = zimage("download")
    assert (run.code, run.out, "is ready" in run.err) == (0, "", True)
    hub.requests.clear()
    assert (zimage(*DRAW).code, zimage("download", "--quiet").err, hub.requests) == (0, "", [])
    [blob] = (path.resolve() for path in hub.cache.rglob("vae/*.safetensors"))
    blob.write_bytes(blob.read_bytes()[:-4] + b"harm")
    run = zimage("download")
    assert (run.code, f"delete {blob}" in run.err) == (3, True)
    blob.unlink()
    assert (zimage("download").code, hub.fetched()) == (0, {"vae/diffusion_pytorch_model.safetensors"})


def test_download_checks_the_device_before_it_fetches(hub, zimage):
    run = zimage("download", "--quant", "int8", "--device", "cuda:99")
    assert (run.code, "cuda:99" in run.err, hub.requests) == (2, True, [])


@pytest.mark.parametrize("quant", ["int8", "q8_0"])
def test_download_prints_the_config_that_reads_only_the_converted_file(hub, zimage, tmp_path, monkeypatch, quant):
    for name in ("XDG_CONFIG_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(tmp_path / 'their "猫" \\ files'))
    model = shutil.copytree(ROOT / "models/demo", "model")
    scheduler = Path(model, "scheduler/scheduler_config.json")
    scheduler.write_text(json.dumps(json.loads(scheduler.read_text()) | {"shift": 2.0}))
    zimage(*DRAW, "--model", model, "--steps", 2, "--quant", quant, "-o", "before.png")
    download = ["download", "--quant", quant, "--device", "cpu"]
    lines = zimage(*download, "--model", model).out
    converted = Path(tomllib.loads(lines)["diffusion_model"])
    written = converted.stat().st_mtime_ns
    config_file().parent.mkdir(exist_ok=True)
    config_file().write_text(lines, "utf-8")
    assert zimage(*download, "--model", model).out == lines
    shutil.rmtree("model/transformer")
    assert zimage(*DRAW, "--steps", 2, "-o", "after.png").code == 0
    assert np.array_equal(pixels("before.png"), pixels("after.png"))
    assert (zimage(*download).code, converted.stat().st_mtime_ns) == (0, written)
    assert "quantised already" in zimage(*download, "--quant", "q4_0").err
    assert hub.requests == []


def test_the_published_files_in_the_models_folder_spare_the_download(hub, files, zimage, monkeypatch):
    for setting, folder in {"diffusion_model": "unet", "llm": "text_encoders", "vae": "vae"}.items():
        Path("models", folder).mkdir(parents=True)
        Path("models", folder, f"{files[setting].stem}.safetensors").symlink_to(files[setting])
    with monkeypatch.context() as patch:
        patch.setenv("ZIMAGE_MODELS_DIR", "models")
        run = zimage(*DRAW, "-o", "local.png")
        assert "Using z_image_turbo_bf16.safetensors, qwen_3_4b.safetensors, ae.safetensors from models" in run.err
        assert zimage("generate", "--from", "local.png", "-o", "again.png").code == 0
        assert hub.fetched() == {"tokenizer/tokenizer.json"}
    # A batch that began on the downloaded model goes on with it.
    Path("a.txt").write_text("a cat")
    batch = [DRAW[0], *DRAW[3:], "--prompts", "a.txt", "-o", "out"]
    assert zimage(*batch).out
    run = zimage(*batch, "--models-dir", "models")
    assert ("0 of 1" in run.err, "Using" in run.err) == (True, False)
