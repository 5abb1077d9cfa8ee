"""`zimage ops`"""

import csv
import io
import sys
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from zimage.cli import options
from zimage.cli.terminal import print_json, print_lines, print_table
from zimage.errors import InputError
from zimage.notices import tell
from zimage.request.model import ModelSpec

if TYPE_CHECKING:
    from zimage.conformance.timing import Timing

ops = options.make_typer(no_args_is_help=True)
Names = Annotated[
    list[str] | None, typer.Argument(metavar="OP", help="The ops' names. [default: all]", show_default=False)
]


@ops.command()
@options.with_flags("spec", ModelSpec, only=["device"])
@options.with_imitation
def test(*, names: Names = None, spec: ModelSpec) -> None:
    """Check every declared case: kernels on a GPU, references on a CPU."""
    from zimage import devices
    from zimage.conformance.checking import Outcome, check
    from zimage.conformance.trials import choose_ops, compile_ahead, trials

    chosen = choose_ops(names or [])
    where = devices.choose_device(spec.device)
    compile_ahead(chosen, where)
    total: Counter[tuple[Outcome, str]] = Counter()
    for op in chosen:
        counts: Counter[Outcome] = Counter()
        for trial in trials(op, where):
            outcome, reason = check(trial, where)
            counts[outcome] += 1
            total[outcome, "" if outcome == Outcome.FAILED else reason] += 1
            if outcome == Outcome.FAILED:
                print_lines([f"FAILED {trial}: {reason}"])
        print_lines([f"{op.name:20}{', '.join(f'{counts[each]} {each}' for each in Outcome if counts[each])}"])
    print_lines([f"\nOn {devices.device_name(where)}:"])
    for (outcome, reason), count in sorted(total.items()):
        print_lines([f"{count:6} {outcome}{f': {reason}' if reason else ''}"])
    if total[Outcome.FAILED, ""]:
        sys.exit(1)


@ops.command()
@options.with_flags("spec", ModelSpec, only=["device"])
@options.with_imitation
def bench(*, names: Names = None, spec: ModelSpec, as_json: options.AsJson = False) -> None:
    """Time the large cases on a GPU, beside torch and a plain copy."""
    from zimage import devices
    from zimage.bench.timing import versions
    from zimage.conformance import timing
    from zimage.conformance.trials import choose_ops, compile_ahead, trials
    from zimage.cuda.card import why_no_kernels

    chosen = choose_ops(names or [])
    where = devices.choose_device(spec.device)
    if reason := why_no_kernels(where):
        raise InputError(f"there are no kernels to time, as {reason}; `zimage ops test` checks the references")
    compile_ahead(chosen, where)
    bulk_rows = timing.bulk_rows(where)
    measured = {}
    for op in chosen:
        tell(f"timing {op.name}")
        for trial in trials(op, where):
            if trial.case.large and trial.hopper and not trial.why_unsupported(where):
                with devices.working(where, f"timing {trial}", "free some memory"):
                    measured[op.name, str(trial.variant), trial.case.name] = timing.measure(trial, where, bulk_rows)
    card = devices.device_name(where)
    if as_json:
        rows = [[*key, *times.cost, *times[1:]] for key, times in measured.items()]
        columns = ["op", "type", "case", "bytes", "flop", "seconds", "torch_seconds", "copy_seconds"]
        print_json({"card": card, "versions": versions(where), "columns": columns, "rows": rows})
        return
    header = [f"On {card}", "zimage", "torch", "copy", "over torch", "over copy"]
    print_table([header, *([f"{op} {kind}: {case}", *_cells(times)] for (op, kind, case), times in measured.items())])


def _cells(times: "Timing") -> list[str]:
    amount, unit = (times.cost.flop / 1e12, "TFLOP/s") if times.cost.flop else (times.cost.bytes / 1e9, "GB/s")
    rates = (f"{amount / seconds:.0f} {unit}" if seconds else "-" for seconds in times[1:])
    return [*rates, *(f"{seconds / times.seconds:.2f}x" if seconds else "-" for seconds in times[2:])]


@ops.command()
def support(
    *, names: Names = None, as_csv: Annotated[bool, options.option("--csv", help="Print CSV.")] = False
) -> None:
    """Print what each backend runs, for each op and type."""
    from zimage.conformance import support as table
    from zimage.conformance.trials import choose_ops

    rows = [["op", "type", *table.BACKENDS]]
    rows += [[op.name, kind, *cells] for op in choose_ops(names or []) for kind, cells in table.support(op).items()]
    if as_csv:
        csv.writer(text := io.StringIO()).writerows(rows)
        print_lines(text.getvalue().splitlines())
    else:
        print_table(rows)
