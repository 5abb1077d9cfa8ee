"""Quantised weights for the linear layers of any torch model."""

from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zimage.errors import InputError
from zimage.formats.tensor import QuantizedTensor
from zimage.quant.tensor import dequantize_tensor, quantize_tensor


class QuantizedLinear(nn.Module):
    """The weight stays compressed, and is expanded for each call. Activations keep their type."""

    outlier_columns: Tensor
    outlier_weights: Tensor
    like: Tensor

    def __init__(self, linear: nn.Linear, mode: str, outlier_columns: Tensor | None = None, **options: Any) -> None:
        super().__init__()
        weight = linear.weight.detach()
        columns = weight.new_empty(0, dtype=torch.int64) if outlier_columns is None else outlier_columns
        if not weight[:, columns].isfinite().all():
            raise InputError("an outlier column has NaN or infinite values, and only finite ones can be quantised")
        q = quantize_tensor(weight.index_fill(1, columns, 0), mode, **options)
        self.in_features, self.out_features, self.mode = linear.in_features, linear.out_features, mode
        self.bias = linear.bias
        # The buffers are integers, which `model.half()` leaves alone. `like` is an empty one that records such casts.
        self.register_buffer("like", weight.new_empty(0), persistent=False)
        self.layouts = {name: (tensor.dtype, tensor.shape) for name, tensor in q.tensors.items()}
        for name, tensor in q.tensors.items():
            self.register_buffer(name, tensor.reshape(-1).view(torch.uint8))
        self.outlier_dtype = torch.float16 if weight.dtype == torch.float16 else torch.bfloat16
        self.register_buffer("outlier_columns", columns)
        self.register_buffer("outlier_weights", weight[:, columns].to(self.outlier_dtype).view(torch.int16))

    @property
    def weight(self) -> Tensor:
        """The dequantised weight. Some parent modules read it instead of calling the layer."""
        tensors = {name: self.get_buffer(name).view(dtype).view(shape) for name, (dtype, shape) in self.layouts.items()}
        shape = torch.Size([self.out_features, self.in_features])
        weight = dequantize_tensor(QuantizedTensor(self.mode, shape, self.like.dtype, **tensors))
        return weight.index_copy_(1, self.outlier_columns, self.outlier_weights.view(self.outlier_dtype).to(weight))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features} to {self.out_features}, {self.mode}, {len(self.outlier_columns)} outlier columns"


def quantize_model(
    module: nn.Module,
    mode: str = "int8",
    *,
    outliers: int = 0,
    calibrate: Callable[[nn.Module], object] | None = None,
    skip: Collection[str] = (),
    **options: Any,
) -> nn.Module:
    """Swaps the `nn.Linear` layers in place, and returns the model. After an error, none is swapped.

    `outliers` input columns of each layer stay in 16 bits: those with the largest weights or, if `calibrate` is given
    to run the model on sample inputs, the largest weights times activations. `options` go to `quantize_tensor`.
    """
    modules = dict(module.named_modules(remove_duplicate=False))
    skip = [skip] if isinstance(skip, str) else skip
    if unknown := [name for name in skip if name not in modules]:
        raise InputError(f"skip names {unknown}, which the model does not have; see model.named_modules()")
    if outliers < 0:
        raise InputError(f"outliers is {outliers}, but it must be 0 or more")
    if calibrate and not outliers:
        raise InputError("outliers is 0, but it must be above 0 for `calibrate`, which only chooses those columns")
    # A layer is left alone if its weight is also used by a module that stays, such as a tied embedding. Quantising it
    # would only add a second copy.
    staying = [inner for name in skip for inner in modules[name].modules()]
    staying += [inner for inner in modules.values() if type(inner) is not nn.Linear]
    kept = {weight for inner in staying for weight in inner.parameters(recurse=False)}
    linears = {name: inner for name, inner in modules.items() if type(inner) is nn.Linear and inner.weight not in kept}
    energy = _input_energy(module, set(linears.values()), calibrate) if calibrate else {}

    swapped: dict[nn.Module, QuantizedLinear] = {}
    for name, linear in linears.items():
        if linear not in swapped:
            scores = linear.weight.detach().float().square().sum(0) * energy.get(linear, 1)
            columns = scores.topk(min(outliers, len(scores))).indices
            try:
                swapped[linear] = QuantizedLinear(linear, "int8" if mode == "w8a16" else mode, columns, **options)
            except InputError as error:
                raise InputError(f"layer {name!r}: {error}. skip=[{name!r}] leaves it as it is") from None
    for name, linear in linears.items():
        if name:  # The model itself has no name. If it is a linear layer, its replacement is returned.
            module.set_submodule(name, swapped[linear])
    return swapped.get(module, module)


def _input_energy(
    module: nn.Module, linears: set[nn.Linear], calibrate: Callable[[nn.Module], object]
) -> dict[nn.Module, Tensor]:
    """Returns the sum of squares of each input column, for each layer that runs."""
    energy: dict[nn.Module, Tensor] = {}

    def note(linear: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        x = args[0] if args else kwargs["input"]
        energy[linear] = x.float().square().reshape(-1, x.shape[-1]).sum(0) + energy.get(linear, 0)

    hooks = [linear.register_forward_pre_hook(note, with_kwargs=True) for linear in linears]
    try:
        with torch.no_grad():
            calibrate(module)
    finally:
        for hook in hooks:
            hook.remove()
    return energy
