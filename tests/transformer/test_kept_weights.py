"""Weights that are kept for the next LoRA, and blocks that are set aside, give what a new model gives."""

import math
import random

import pytest
import tiny
import torch
from tiny import DEVICES, lacks_fp8, make_lora, spelled

from zimage import Transformer, devices
from zimage.checkpoint import reader
from zimage.devices import GIB
from zimage.transformer import weights

FORMATS = {
    "floats": (None, None),
    "floats as int8": (None, "int8"),
    "stored int8": ("int8", None),
    "stored fp8": ("fp8", "fp8"),
    "gguf": ("q4_0", None),
    "gguf as int8": ("q4_0", "int8"),
}


@pytest.fixture(autouse=True)
def keeping_on_a_cpu_too(monkeypatch):
    monkeypatch.setattr(weights, "KEEPING_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(devices, "available_host_bytes", lambda: math.inf)
    monkeypatch.setattr(reader, "CONVERTED_VALUES", 1)


@pytest.fixture(scope="module")
def loras(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("loras")
    return [tiny.save(folder / f"{seed}.safetensors", spelled(make_lora(reference, seed))) for seed in range(2)]


@pytest.fixture
def threads_jobs(monkeypatch):
    jobs, submit = [], reader.Reader._submit
    monkeypatch.setattr(reader.Reader, "_submit", lambda *arguments: jobs.append(arguments[1]) or submit(*arguments))
    return jobs


def step(module):
    generator = torch.Generator().manual_seed(0)
    latent, text = torch.randn(1, 16, 6, 4, generator=generator), torch.randn(1, 5, 64, generator=generator)
    return module(latent, torch.tensor([0.3]), text)[0].cpu()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("stored", "quant"), FORMATS.values(), ids=FORMATS)
def test_no_history_changes_the_result(folder, zimage, loras, device, stored, quant):
    if quant == "fp8" and lacks_fp8(device):
        pytest.skip("the card has no FP8")
    path = folder
    if stored:
        path = "model.gguf" if stored == "q4_0" else "model.safetensors"
        zimage("convert", "--model", folder, "--quant", stored, "-o", path, "--device", "cpu")

    def new(strengths):
        module = Transformer.from_file(path, device=device, dtype=torch.bfloat16, quant=quant)
        module.set_loras(strengths)
        return module

    choices = [{}, {loras[0]: 1}, {loras[0]: 0.003}, {loras[1]: -0.5, loras[0]: 0.5}]
    expected = [step(new(strengths)) for strengths in choices]
    assert len({each.numpy().tobytes() for each in expected}) == len(choices)
    rng, module, chosen = random.Random(0), new({}), 0
    total = module.footprint.total
    module.fit(math.inf, GIB, GIB)
    for _ in range(10 if device == "cpu" else 60):
        action = rng.choice(["change", "change", "change", "fit", "fit", "release", "set aside"])
        if action == "change":
            chosen = rng.randrange(len(choices))
            module.set_loras(choices[chosen])
        elif action == "release":
            with torch.inference_mode():  # ComfyUI takes memory back in this mode.
                module.release(rng.uniform(0, 2 * total))
        else:
            if action == "set aside":
                with torch.inference_mode():
                    module.set_aside()
            module.fit(rng.choice([total, total, 0.9 * total]), GIB, rng.choice([0, total / 3, GIB]))
        assert torch.equal(step(module), expected[chosen]), action


@pytest.mark.parametrize(
    ("device", "idle_bytes"), [("cpu", GIB), *(pytest.param("cuda", size, marks=pytest.mark.gpu) for size in (GIB, 0))]
)
def test_later_changes_read_no_weights(folder, loras, threads_jobs, device, idle_bytes):
    module = Transformer.from_file(folder, device=device, dtype=torch.bfloat16, quant="int8")
    module.fit(math.inf, GIB, idle_bytes)
    assert module.cached_bytes == 0
    module.set_loras({loras[0]: 1})
    [(lora, _)] = module.loras
    module.use_loras(((lora, 0.9),))
    assert threads_jobs
    threads_jobs.clear()
    module.use_loras(((lora, 0.5),))
    module.use_loras(())
    assert not threads_jobs
    assert (module.cached_bytes > 0) == (idle_bytes > 0)
    assert all(each.is_pinned() for each in module.weights.plain.in_host.values())


@pytest.mark.parametrize("device", DEVICES)
def test_the_caches_keep_to_the_plan_and_are_the_first_to_go(folder, loras, device):
    module = Transformer.from_file(folder, device=device)
    total = module.footprint.total
    module.fit(total, GIB, total / 2)
    module.set_loras({loras[0]: 1})
    assert total / 4 < module.cached_bytes <= total / 2
    module.fit(total, GIB, total / 4)
    assert 0 < module.cached_bytes <= total / 4
    module.release(module.cached_bytes)
    assert (module.resident_bytes, module.plan.streamed) == (total, frozenset())


@pytest.mark.gpu
def test_a_change_in_place_keeps_the_graphs(folder, loras):
    module = Transformer.from_file(folder, device="cuda")
    plain = [step(module) for _ in range(3)][-1]
    graphs = dict(module.graphs.cache.graphs)
    module.set_loras({loras[0]: 1})
    assert not torch.equal(step(module), plain)
    assert module.graphs.cache.graphs == graphs != {}


@pytest.mark.gpu
def test_blocks_that_were_set_aside_are_not_read_again(folder, threads_jobs):
    module = Transformer.from_file(folder, device="cuda", quant="int8")
    before = step(module)
    module.set_aside()
    assert module.resident_bytes == 0
    threads_jobs.clear()
    assert torch.equal(step(module), before)
    # Only a block's matrices are converted as they are read.
    assert reader._ThreadState.pass_rows not in threads_jobs
