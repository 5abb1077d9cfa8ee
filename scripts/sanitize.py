"""Runs every kernel's small cases under compute-sanitizer, from the CUDA toolkit.

    python scripts/sanitize.py memcheck|racecheck|synccheck|initcheck [75|80|86|89] [OP ...]

With a number, the kernels are those of that older card, as with `--as-sm`.
The references do not run, so that every report is about our own kernels.
"""

import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))


def zero_handover_marks() -> None:
    """Attention polls these before anything has written them. initcheck would drop other reports to make room."""
    from zimage.ops.attention_schedule import HANDOVER_WARPS, MARK_BYTES, Assignment

    for_launch = Assignment.for_launch

    def with_zeroed_marks(assignment, like, blocks):
        schedule, handovers = for_launch(assignment, like, blocks)
        if handovers is not None:
            handovers.view(blocks, HANDOVER_WARPS, -1)[..., -MARK_BYTES:].zero_()
        return schedule, handovers

    Assignment.for_launch = with_zeroed_marks


def launch_all(names: list[str]) -> None:
    import torch

    from zimage import ops
    from zimage.conformance.trials import choose_ops, compile_ahead, trials
    from zimage.errors import InputError

    device, chosen = torch.device("cuda", 0), choose_ops(names)
    compile_ahead(chosen, device)
    for op in chosen:
        small = [t for t in trials(op, device) if not (t.case.large or t.case.huge or t.why_unsupported(device))]
        for trial in small:
            try:
                with ops.policy(demand=True, hopper=trial.hopper):
                    op(*trial.arguments(device))
            except InputError:
                if not trial.case.raises:
                    raise
        torch.cuda.synchronize(device)
        print(f"{op.name}: {len(small)} cases ran", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    tool, *names = sys.argv[1:]
    if tool == "--inside":
        from zimage.cuda.card import imitating

        sm = int(names.pop(0)) if names and names[0].isdigit() else None
        zero_handover_marks()
        with imitating(sm):
            launch_all(names)
    else:
        # API errors are not reported, since cuda-python probes the driver with calls that may fail.
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        # The libraries' kernels are left out by their mangled names, except for initcheck, which must see their writes.
        if tool != "initcheck":
            sanitizer += ["--kernel-name-exclude", "kns=_Z"]
        # Without torch's caching every tensor is an allocation of its own, so no stray access lands in a neighbour.
        environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        sys.exit(subprocess.call([*sanitizer, sys.executable, __file__, "--inside", *names], env=environment))
