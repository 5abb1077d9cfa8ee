import gc
import os
import signal
import sys
from types import SimpleNamespace

import pytest
import torch

from zimage import ZImagePipeline, cli
from zimage.cuda.card import imitating, is_nvidia


def pytest_addoption(parser):
    parser.addoption("--as-sm", type=int, choices=[75, 80, 86, 89], help="run the GPU tests on an older card's code")


def pytest_configure():
    # A shell makes a background job ignore Ctrl-C. The commands that the tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def imitated_card(request):
    with imitating(request.config.getoption("--as-sm")):
        yield


def pytest_collection_modifyitems(items):
    # The compilations are many and short, so as the last tests they let all the workers finish together.
    items.sort(key=lambda item: item.path.name == "test_compile.py")
    if not (torch.cuda.is_available() and is_nvidia(torch.device("cuda"))):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def pytest_collection_finish():
    # The imports have made a million objects that never die, which every full collection would otherwise visit.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def own_cache_and_config(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        for name in [name for name in os.environ if name.startswith("ZIMAGE_")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def reference():
    """diffusers' pipeline, with a tiny random model."""
    import tiny

    return tiny.make_reference()


@pytest.fixture(scope="session")
def folder(reference, tmp_path_factory):
    """The reference as a hub folder, in F32 shards that split inside blocks."""
    path = tmp_path_factory.mktemp("hub")
    reference.save_pretrained(path, max_shard_size="10MB")
    return path


@pytest.fixture(scope="session")
def tensors(reference):
    import tiny

    return tiny.single_file_tensors(reference)


@pytest.fixture(scope="session")
def files(tensors, folder, tmp_path_factory):
    """`from_files` arguments for the reference."""
    import tiny

    path = tmp_path_factory.mktemp("single")
    names = {"diffusion_model": "z_image_turbo_bf16.safetensors", "llm": "qwen_3_4b.safetensors", "vae": "ae.sft"}
    return {slot: tiny.save(path / name, tensors[slot]) for slot, name in names.items()} | {
        "tokenizer": folder / "tokenizer"
    }


@pytest.fixture(scope="session")
def harsh(tmp_path_factory):
    """A reference with outlier channels and activations beyond FP16's range, as trained weights have."""
    import tiny

    pipe, path = tiny.make_harsh(tiny.make_reference()), tmp_path_factory.mktemp("harsh")
    pipe.save_pretrained(path)
    return SimpleNamespace(reference=pipe, folder=path)


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """A reference with enough layers for a ControlNet, and its folder."""
    import tiny

    pipe = tiny.make_reference(transformer={"n_layers": 6})
    pipe.save_pretrained(folder := tmp_path_factory.mktemp("deep"))
    return pipe, folder


@pytest.fixture(scope="session")
def pipe(folder):
    return ZImagePipeline.from_pretrained(folder, torch_dtype=torch.float32).to("cpu")


@pytest.fixture
def fused_fp16(monkeypatch):
    """Gives FP16 on a CPU the types that it has on a card with kernels."""
    monkeypatch.setattr("zimage.loading.arithmetic.why_no_kernels", lambda _: None)


@pytest.fixture
def zimage(monkeypatch, capsys, tmp_path):
    """Runs the command in an empty folder. An exception that would be a traceback fails the test."""
    here = tmp_path / "here"
    here.mkdir()
    monkeypatch.chdir(here)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["zimage", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=ending.value.code, out=out, err=err, files=sorted(p.name for p in here.iterdir()))

    return run
