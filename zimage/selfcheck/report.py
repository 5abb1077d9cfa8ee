"""The findings as Markdown, to paste into a bug report."""

from collections.abc import Iterator

from zimage.selfcheck.findings import EXACT, Facts, where

# One wrong kernel fails many cases.
MAX_PROBLEMS = 10


def as_markdown(facts: Facts) -> Iterator[str]:
    problems, exact = facts["problems"], facts["modes"][EXACT]
    yield f"### zimage check: {'something is wrong' if problems else 'nothing is wrong'}"
    yield ""
    yield f"- {facts['card']} on {facts['system']}, with " + ", ".join(map(" ".join, facts["versions"].items()))
    stored = ", from a quantised file" if facts["is_stored_quantized"] else ""
    yield f"- {facts['model']} in {facts['dtype']}{stored}, {facts['width']}x{facts['height']}, {facts['steps']} steps"
    if facts["why_no_kernels"]:
        yield f"- Kernels: none to compare, since {facts['why_no_kernels']}"
    counts = facts["cases"]["counts"]
    yield "- The ops' cases: " + ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count)
    if peak := exact.get("fp16_peak"):
        yield f"- FP16: the largest value takes {100 * peak['share_of_range']:.3g}% of its range, in {where(peak)}"
    if skipped := sum(mode.get("calls_not_compared", 0) for mode in facts["modes"].values()):
        yield f"- Not compared: {skipped} calls, whose references overflowed or had too little memory"
    yield ""
    yield "| Mode | it/s | PSNR against exact | SSIM | Blocks compared | Kernel nearest its limit |"
    yield "| --- | ---: | ---: | ---: | ---: | --- |"
    for name, mode in facts["modes"].items():
        yield _row(name, mode)
        if "references" in mode:
            yield _row(f"{name}, with no kernels", mode["references"])
    if problems:
        yield ""
        yield from (f"- {problem}" for problem in problems[:MAX_PROBLEMS])
        if len(problems) > MAX_PROBLEMS:
            yield f"- There are {len(problems) - MAX_PROBLEMS} more, which `--json` lists."


def _row(name: str, mode: Facts) -> str:
    cells = [f"{name} ({mode['error']})" if "error" in mode else name]
    for key, form in (("it_per_s", "{:.2f}"), ("psnr", "{:.1f} dB"), ("ssim", "{:.4f}")):
        cells.append(form.format(mode[key]) if key in mode else "")
    if blocks := mode.get("blocks"):
        worst = max(blocks, key=lambda block: block["share_of_allowed"])
        cells += [str(len(blocks)), f"{worst['op']} in {where(worst)}: {worst['error']:.2%} of {worst['allowed']:.2%}"]
    else:
        cells += ["", ""]
    return f"| {' | '.join(cells)} |"
