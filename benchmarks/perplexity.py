"""Memory and perplexity of a trained language model, before and after `quantize_model`. It prints a Markdown table.

The text is the Python language reference that comes with Python, so no data set is downloaded.
"""

import itertools
import platform
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from zimage.quant import MODES, quantize_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS, WINDOW_TOKENS, OUTLIERS = 16, 512, 8


def text_windows() -> tuple[torch.Tensor, ...]:
    ids = AutoTokenizer.from_pretrained(MODEL)("\n".join(topics.values()), return_tensors="pt").input_ids
    return ids.split(WINDOW_TOKENS, dim=1)


@torch.no_grad()
def main() -> None:
    sample, *windows = text_windows()[: WINDOWS + 1]
    calibrated = {"outliers": OUTLIERS, "calibrate": lambda model: model(sample)}
    runs = [(None, {}), *((mode, {}) for mode in MODES), ("int8", calibrated), ("q4_0", calibrated)]
    print(f"Python {platform.python_version()}, torch {torch.__version__}\n")
    print("| Mode | MB | Perplexity |\n| --- | ---: | ---: |")
    for mode, options in runs:
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
        if mode:
            quantize_model(model, mode, **options)
        size = sum(tensor.nbytes for tensor in itertools.chain(model.parameters(), model.buffers()))
        loss = torch.stack([model(window, labels=window).loss for window in windows]).mean()
        name = (f"`{mode}`" if mode else "BF16") + (f", {OUTLIERS} calibrated outliers" if options else "")
        print(f"| {name} | {size / 1e6:.0f} | {loss.exp():.2f} |", flush=True)


if __name__ == "__main__":
    main()
