"""Each eight-bit scheme's error in the linear layers of a trained model with outliers. It prints a Markdown table."""

import statistics

import torch
from perplexity import MODEL, text_windows
from transformers import AutoModelForCausalLM

from zimage import ops
from zimage.formats.rotation import group_for
from zimage.quant import QuantizedTensor

SCHEMES = [("int8", True), ("int8", False), ("fp8", True), ("fp8", False)]


def error(x: torch.Tensor, weight: torch.Tensor, mode: str, rotated: bool) -> float:
    group, exact = group_for("int8", x.shape[1]) if rotated else 1, x @ weight.T
    a, b = (QuantizedTensor(mode, t.shape, t.dtype, *ops.rotate_quantize(t, mode, group)) for t in (x, weight))
    return ((ops.linear(a, b) - exact).norm(dim=1) / exact.norm(dim=1)).mean().item()


@torch.no_grad()
def main() -> None:
    model, layers = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).model, []
    for layer in (module for module in model.modules() if isinstance(module, torch.nn.Linear)):
        layer.register_forward_pre_hook(lambda layer, inputs: layers.append((inputs[0][0], layer.weight)))
    model(text_windows()[0])
    print(f"| {len(layers)} layers | mean error | worst layer |\n| --- | ---: | ---: |")
    for mode, rotated in SCHEMES:
        errors = [error(x, weight, mode, rotated) for x, weight in layers]
        name = f"`{mode}`, {'rotated' if rotated else 'not rotated'}"
        print(f"| {name} | {statistics.fmean(errors):.4f} | {max(errors):.4f} |")


if __name__ == "__main__":
    main()
