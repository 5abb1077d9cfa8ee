"""Writes the figures of README.md and docs/, and the chart, from benchmarks/results.json."""

import itertools
import json
import re
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GIB = 1 << 30


def table(*rows: list[str], has_figures: bool = True) -> str:
    """Figures, which follow the first column, are aligned to the right."""
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    rule = " ---: |" if has_figures else " --- |"
    return "\n".join([header, "| --- |" + rule * (len(rows[0]) - 1), *body])


def ms(seconds: float) -> str:
    return f"{1000 * seconds:.1f}"


def conditions(results: dict) -> str:
    versions = results["versions"]
    return (
        f"Measured on one {results['card']}, with torch {versions['torch']}, NVRTC {versions['nvrtc']} and diffusers "
        f"{results['exactness']['diffusers_version']}, with full-size random weights, and in BF16 unless stated."
    )


RIVALS = {
    "zimage_int8": "zimage, INT8",
    "node_int8": "ComfyUI with our node, INT8",
    "accelerated_int8": "diffusers with `accelerate`, INT8",
    "node_int8_as_sm89": "ComfyUI with our node, INT8, with our kernels for SM89",
    "zimage": "zimage",
    "node": "ComfyUI with our node",
    "accelerated": "diffusers with `accelerate`",
    "diffusers_compiled": "diffusers, blocks compiled",
    "comfyui_int8_ck_attention": "ComfyUI, INT8 with its INT8 attention",
    "comfyui_int8": "ComfyUI, INT8 with exact attention",
    "comfyui_ck_attention": "ComfyUI, with its INT8 attention",
    "comfyui": "ComfyUI",
    "diffusers": "diffusers",
}
NOT_IN_HEADLINE = ("node_int8_as_sm89", "comfyui_int8")


def headline(results: dict) -> str:
    rivals = {title: results["hosts"][name] for name, title in RIVALS.items() if name not in NOT_IN_HEADLINE}
    rows = (
        [title, f"{1 / own['1024']:.1f}", f"{own['picture']:.2f} s", f"{own['cold']:.1f} s"]
        for title, own in sorted(rivals.items(), key=lambda rival: rival[1]["1024"])
    )
    header = ["1024x1024, 8 steps", "it/s", "warm picture", "new process to saved picture"]
    return f"{table(header, *rows)}\n\n{conditions(results)}"


def hosts(results: dict) -> str:
    rivals = {title: results["hosts"][name] for name, title in RIVALS.items()}
    rows = (
        [title, ms(own["512"]), ms(own["1024"]), f"{own['peak_memory_bytes'] / GIB:.1f}"]
        for title, own in rivals.items()
    )
    return table(["program", "ms a step, 512x512", "ms a step, 1024x1024", "peak GiB"], *rows)


def in_comfyui(results: dict) -> str:
    kinds = {"new_seed": "new seed", "new_prompt": "new prompt", "new_strength": "new strength", "small": "512x512"}
    rows = (
        [title, gib, *(f"{times[name][kind]:.2f}" for kind in kinds)]
        for gib, times in results["in_comfyui"].items()
        for name, title in RIVALS.items()
        if name in times
    )
    return table(["s a picture", "GiB", *kinds.values()], *rows)


def pictures(results: dict) -> str:
    rows = ([name, ms(own["ours"]), ms(own["pillow"])] for name, own in results["pictures"].items())
    return table(["ms", "zimage", "Pillow"], *rows)


def ratios(*rows: tuple[str, float, float]) -> str:
    """Each row has a title, a time, and the time that it is compared with."""
    return table(["time of", "ratio"], *([title, f"{time / other:.2f}"] for title, time, other in rows))


def older_cards(results: dict) -> str:
    own = results["older_cards"]
    return ratios(
        ("SM89's INT8 step at 1024x1024, over the kitchen floor", own["1024"]["step"], own["1024"]["kitchen_floor"]),
        ("the same at 512x512", own["512"]["step"], own["512"]["kitchen_floor"]),
        ("an FP16 picture, over a BF16 one", own["fp16"], own["bf16"]),
        ("SM75's INT8 picture in FP16, over SM89's in BF16", own["sm75_int8"], own["sm89_int8"]),
    )


def older_kernels(results: dict) -> str:
    times = {(row["name"], row["tokens"]): row for row in results["older_kernels"]}
    names, lengths = dict.fromkeys(name for name, _ in times), sorted({tokens for _, tokens in times})

    def cell(row: dict) -> str:
        return f"{1e6 * row['ours']:.0f} ({row['ours'] / row['kitchen']:.2f})"

    rows = ([name, *(cell(times[name, tokens]) for tokens in lengths)] for name in names)
    return table(["us (over comfy-kitchen's)", *(f"{tokens} tokens" for tokens in lengths)], *rows)


def attention_errors(results: dict) -> str:
    rows = (
        [name, *(f"{error:.2%}" for error in errors.values())]
        for name, errors in results["attention"]["errors"].items()
    )
    return table(["error from FP32", "zimage", "comfy-kitchen"], *rows)


def waiting(results: dict) -> str:
    own = results["waiting"]
    return ratios(
        ("a `--keep-warm` command from start to exit, over a warm picture", own["warm_command"], own["picture"]),
        ("a masked edit of 12 megapixels from Python, over a plain picture", own["masked_edit"], own["picture"]),
        ("50 guided steps with `--cache`, over without", own["guided_cache"], own["guided"]),
    )


def shortcuts(results: dict) -> str:
    own, large = results["eight_bits"]["1024"], results["eight_bits"]["2048"]
    return ratios(
        (
            "an INT8 picture with `--progressive`, over without",
            own["progressive_picture"],
            own["int8_attention_picture"],
        ),
        (
            "an INT8 2048x2048 picture with `--attention int8`, over without",
            large["int8_attention_picture"],
            large["int8_picture"],
        ),
    )


def step_times(results: dict, size: str) -> dict[str, float]:
    engine = results["engine"][size]
    return {
        "zimage": engine["step"],
        "the floor": engine["floor_step"],
        "zimage, no Hopper kernels": engine["step_without_hopper_kernels"],
        "zimage, unfused": engine["unfused_step"],
    }


def steps(results: dict) -> str:
    sizes = [step_times(results, size) for size in ("512", "1024")]
    rows = (
        [name, *(cell for times in sizes for cell in (ms(times[name]), f"{times[name] / times['the floor']:.2f}"))]
        for name in sizes[0]
    )
    return table(["ms a step", "512x512", "over the floor", "1024x1024", "over the floor"], *rows)


def profile(results: dict) -> str:
    times = results["engine"]["profile"]
    kernels = list(times["kernels"].items())[:10]
    return "\n\n".join(
        [
            table(["stage", "ms"], *([name, ms(time)] for name, time in times["stages"].items())),
            table(
                ["kernel", "ms"], *([f"`{re.split(r'(?<=.)[(<]', name)[0][:48]}`", ms(time)] for name, time in kernels)
            ),
        ]
    )


def growth(results: dict) -> str:
    rows = (
        [f"{row['width']}x{row['height']}", str(row["prompt_tokens"]), str(row["batch"])]
        + [f"{value:.2f}" for value in (row["first"], row["warm"])]
        + [f"{row['flop'] / row['warm'] / 1e12:.0f}", f"{row['peak_memory_bytes'] / GIB:.1f}"]
        for row in results["growth"]["rows"]
    )
    return table(["size", "prompt tokens", "batch", "first, s", "warm, s", "TFLOP/s", "peak GiB"], *rows)


def mixed(results: dict) -> str:
    keys = ("allocated_bytes", "reserved_bytes", "host_bytes")
    rows = ([str(row["pictures"]), *(f"{row[key] / GIB:.2f}" for key in keys)] for row in results["growth"]["mixed"])
    return table(["after pictures", "GPU in use, GiB", "GPU reserved, GiB", "host, GiB"], *rows)


def startup(results: dict) -> str:
    names = {
        "hub_folder": "zimage, from the hub folder (33 GB)",
        "single_files": "zimage, from single files (21 GB)",
        "first_ever": "zimage, from the hub folder, with no kernel cached",
        "diffusers": "diffusers, from the hub folder",
        "import_torch": '`python -c "import torch"`, to its exit',
        "demo": "`zimage generate --model demo`, to its exit",
        "help": "`zimage --help`, to its exit",
    }
    rows = ([name, f"{results['startup'][key]:.2f}"] for key, name in names.items())
    return table(["new process", "s"], *rows)


def exactness(results: dict) -> str:
    psnr = results["exactness"]["psnr_from_fp32"]
    return table(["BF16", "dB from diffusers in FP32"], *([name, f"{value:.1f}"] for name, value in psnr.items()))


def eight_bits(results: dict) -> str:
    sizes, rows = [results["eight_bits"][size] for size in ("512", "1024")], []
    for name in (
        "floor_step",
        *(f"{mode}_{part}" for part in ("step", "picture") for mode in ("int8", "int8_attention", "fp8")),
    ):
        floors = 8 if name.endswith("picture") else 1
        cells = ((ms(times[name]), f"{times[name] / (floors * times['floor_step']):.2f}") for times in sizes)
        rows.append([name.replace("_attention", " with int8 attention,").replace("_", " "), *itertools.chain(*cells)])
    header = ["ms", "512x512", "over the BF16 floor", "1024x1024", "over the BF16 floor"]
    return table(header, *rows)


def files(results: dict) -> str:
    times, sizes, loads = (results["files"][key] for key in ("steps", "transformer_bytes", "load_seconds"))
    rows = ([name.upper(), f"{sizes[name] / GIB:.1f}", ms(t), f"{t / times['bf16']:.2f}"] for name, t in times.items())
    text = table(["transformer", "GiB on the GPU", "ms a step, 1024x1024", "over BF16"], *rows)
    loading = f"A BF16 file loads in {loads['None']:.1f} s, and in {loads['int8']:.1f} s with `--quant int8`."
    return f"{text}\n\n{loading}"


LORA_SETUPS = {"bf16": "BF16", "int8": "INT8", "q4_k_as_int8": "Q4_K as INT8", "int8_in_8_gib": "INT8 in 8 GiB"}
LORA_CHANGES = {
    "unseen": "a LoRA that has not been read yet",
    "new_strength": "a new strength",
    "faint": "a faint strength",
    "used_before": "a LoRA that was used before",
    "none": "no LoRA again",
    "unseen_large": "an unread LoRA of rank 128",
    "new_strength_large": "a new strength for it",
    "first_change": "the first change in a process",
    "second_change": "the second change",
}


def loras(results: dict) -> str:
    setups, compressed = [results["loras"][name] for name in LORA_SETUPS], results["loras"]["compressed"]
    rows = ([title, *(f"{own[name] / own['plain']:.2f}" for own in setups)] for name, title in LORA_CHANGES.items())
    text = table(["a picture after this, over a plain one", *LORA_SETUPS.values()], *rows)
    slowdown = compressed["step_with"] / compressed["step_without"] - 1
    return f"{text}\n\nOn a Q4_K file that stays compressed, a LoRA adds {slowdown:.0%} to each step."


def host_loras(results: dict) -> str:
    rivals = {
        title: results["hosts"][name] for name, title in RIVALS.items() if "unseen_lora" in results["hosts"][name]
    }
    rows = (
        [title, *(f"{own[key]:.2f}" for key in ("picture", "unseen_lora", "new_strength"))]
        for title, own in rivals.items()
    )
    return table(["s for a picture", "plain", "after a new LoRA", "after a new strength"], *rows)


INTERFACE_JOBS = {
    "small": "640x384",
    "portrait": "832x1216",
    "unseen_lora": "the same, with a LoRA that has not been read yet",
    "new_strength": "with a new strength for it",
    "no_lora_again": "with no LoRA again",
    "nag": "with `--nag`",
    "hires": "with `--hires 1.5`",
    "enlarged": "an 800x608 photo with `--hires 2.5`",
    "only_masked": "`--only-masked` on 6 megapixels",
}


def interfaces(results: dict) -> str:
    times = [results["interfaces"][name] for name in ("python", "command", "server")]
    rows = ([title, *(f"{own[job]:.2f}" for own in times)] for job, title in INTERFACE_JOBS.items())
    return table(["s", "Python", "warm command", "server"], *rows)


def large_pictures(results: dict) -> str:
    own = results["large_pictures"]
    capped, uncapped, prompts = own["decoding_in_8_gib"], own["decoding"]["later"], own["prompts_in_11_gib"]
    return ratios(
        ("`--hires 2`, over a plain picture", own["hires_2"], own["plain"]),
        ("a 1024x1024 photo enlarged to 4096x4096, over a plain picture", own["enlarged_to_4096"], own["plain"]),
        ("`--only-masked` on 12 megapixels, over a plain picture", own["only_masked"], own["plain"]),
        ("decoding 2048x2048 in 8 GiB, over decoding it with no cap", capped["later"], uncapped),
        ("the same for the first time, which pins memory for the blocks", capped["first"], uncapped),
        ("in 11 GiB, the slowest of the second to fifth prompts, over the tenth", max(prompts[1:5]), prompts[9]),
    )


def steering(results: dict) -> str:
    own = results["steering"]
    return ratios(
        ("a step with `--nag`, over one without", own["step_with_nag"], own["step"]),
        ("a four-step TwinFlow picture, over 8 floor steps", own["twinflow_picture"], 8 * own["floor_step"]),
    )


def live(results: dict) -> str:
    own = results["live"]
    return ratios(
        ("a change while nothing is drawn, over a warm picture", own["when_idle"], own["warm_picture"]),
        ("a change that cancels a picture, over a warm picture", own["when_drawing"], own["warm_picture"]),
    )


def proof(results: dict) -> str:
    rows = ([mode, str(own["entry_points"]), f"{own['seconds']:.2f}"] for mode, own in results["proof"].items())
    return table(["model", "kernels", "s, once"], *rows)


def small_cards(results: dict) -> str:
    rows = (
        [str(row["cap"] or "none"), row["quant"] or "BF16", str(row["side"]), str(row["streamed_blocks"])]
        + [f"{row[key]:.2f}" for key in ("later_text", "steps", "decode")]
        + [{True: "yes", False: "no", None: ""}[row["same_latents"]]]
        for row in results["small_cards"]
    )
    header = [
        "cap, GiB",
        "type",
        "side",
        "streamed blocks",
        "a new prompt, s",
        "steps, s",
        "decoding, s",
        "same latents",
    ]
    return table(header, *rows)


def throughput(results: dict) -> str:
    ways = [way for way in results["throughput"]["bf16"] if way != "bare"]
    rows = (
        [name, f"{rates['bare']:.2f}"]
        + [f"{value:.2f}" for way in ways for value in (rates[way], rates[way] / rates["bare"])]
        for name, rates in results["throughput"].items()
    )
    return table(
        ["pictures a second", "bare loop", *(title for way in ways for title in (way, "over the loop"))], *rows
    )


def capacity(results: dict) -> str:
    rates = {size: 3600 / results["engine"][size]["picture"] for size in ("512", "1024")}
    rows = ([f"{size}x{size}", *(f"{round(gpus * rate, -2):,.0f}" for gpus in (1, 8))] for size, rate in rates.items())
    return table(["estimated pictures an hour, BF16", f"one {results['card']}", "eight"], *rows)


def chart(results: dict) -> str:
    """It shows 1024x1024, where the stock programs depend least on the CPU."""
    times = {name: results["hosts"][name]["1024"] for name in RIVALS if name not in NOT_IN_HEADLINE}
    bottom = 36 + 26 * len(times)
    parts = [f'<rect width="760" height="{bottom + 28}" fill="white"/>']
    parts.append('<text x="260" y="22" font-weight="bold">1024x1024, ms a step</text>')
    for row, (name, time) in enumerate(sorted(times.items(), key=lambda rival: rival[1])):
        top, width = 36 + 26 * row, 440 * time / max(times.values())
        colour = "#a7adb5" if name.startswith(("comfyui", "diffusers")) else "#d1453b"
        parts.append(f'<text x="250" y="{top + 14}" text-anchor="end">{RIVALS[name].replace("`", "")}</text>')
        parts.append(f'<rect x="260" y="{top}" width="{width:.0f}" height="18" fill="{colour}"/>')
        parts.append(f'<text x="{266 + width:.0f}" y="{top + 14}">{ms(time)}</text>')
    note = f"{results['card']}, random weights, BF16 unless stated"
    parts.append(f'<text x="260" y="{bottom + 16}" fill="#555">{note}</text>')
    style = 'font-family="sans-serif" font-size="13"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {bottom + 28}" {style}>'
    return "\n".join([opening, *parts, "</svg>\n"])


def filled(page: Path, block: Callable[[str], str]) -> str:
    """The page's text, with `block(name)` between each <!-- name --> and <!-- end -->."""
    return re.sub(
        r"(?s)<!-- (\w+) -->\n.*?<!-- end -->",
        lambda match: f"<!-- {match[1]} -->\n{block(match[1])}\n<!-- end -->",
        page.read_text("utf-8"),
    )


def generated() -> dict[Path, str]:
    """Each file's text, with each block made by the function of its name."""
    results = json.loads((ROOT / "benchmarks/results.json").read_text())

    def block(name: str) -> str:
        text, card = globals()[name](results), results.get("other_runs", {}).get(name)
        return f"{text}\n\nFrom a run of its own, on one {card}." if card else text

    pages = (ROOT / "README.md", ROOT / "docs/performance.md", ROOT / "docs/serving.md")
    texts = {page: filled(page, block) for page in pages}
    return texts | {ROOT / "docs/performance.svg": chart(results)}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, "utf-8")
