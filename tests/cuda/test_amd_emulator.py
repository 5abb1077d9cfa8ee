"""The kernels' machine code for AMD cards, run in an emulator and judged as `zimage ops test` judges it on a card."""

import pytest
import rocm
import torch
from amd_emulator import needs_emulator
from tiny import paint, psnr

from zimage import ZImagePipeline, ops
from zimage.conformance.checking import Outcome, Verdict, check
from zimage.conformance.trials import Trial, trials

pytestmark = [rocm.needs_rocm, needs_emulator]
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
# The emulator does not know the RX 6000's instructions.
ARCHITECTURES = [name for name in rocm.ARCHITECTURES if name != "gfx1030"]


class InMainMemory(Trial):
    def arguments(self, device):
        return super().arguments(CPU)


@pytest.mark.parametrize("op", rocm.PORTABLE_OPS, ids=lambda op: op.name)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_machine_code_passes_the_ops_small_cases(architecture, op):
    with rocm.simulated_card(architecture, emulate=True) as runtime:
        small = [trial for trial in trials(op, GPU) if not (trial.case.large or trial.case.huge)]
        verdicts = {
            str(trial): check(InMainMemory(op, trial.variant, trial.case), GPU)
            for trial in small
            if not trial.why_unsupported(GPU)
        }
    assert {name: verdict for name, verdict in verdicts.items() if verdict != Verdict(Outcome.PASSED)} == {}
    assert runtime.launched


@pytest.mark.parametrize(
    ("architecture", "dtype", "least_psnr"),
    [("gfx1100", torch.bfloat16, 40), ("gfx1201", torch.float16, 50), (ARCHITECTURES[2], torch.float32, 100)],
)
def test_the_machine_code_passes_its_proofs_and_draws_diffusers_picture(
    architecture, dtype, least_psnr, folder, reference, capsys
):
    size = {"height": 32, "width": 48, "num_inference_steps": 2}
    with rocm.simulated_card(architecture, emulate=True), ops.trace() as calls:
        picture = paint(ZImagePipeline.from_pretrained(folder, torch_dtype=dtype).to("cpu"), **size)
    assert {name for name, reason in calls if reason is None} >= {"rms_affine", "qk_norm_rope", "swiglu", "group_norm"}
    assert "did not pass" not in capsys.readouterr().err
    assert psnr(picture, paint(reference, **size)) > least_psnr
