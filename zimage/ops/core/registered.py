"""Registers every op as `torch.ops.zimage.NAME`, so that `torch.compile` treats it as one node.

This is imported when the compiler first meets an op, so a program that compiles nothing never pays for it. An op's
schema is made from its reference's annotations. A schema has only flat types, so a `QuantizedTensor` or a named tuple
is passed as several arguments.
"""

import inspect
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from zimage.formats.tensor import QuantizedTensor
from zimage.ops.core.operands import needs_gradient, tensors_in
from zimage.ops.core.policy import policy
from zimage.ops.core.registry import OPS

if TYPE_CHECKING:
    from zimage.ops.core.op import Op

QUANTIZED = {
    "": "Tensor",
    "_scale": "Tensor?",
    "_tensor_scale": "Tensor?",
    "_mode": "str?",
    "_shape": "SymInt[]",
    "_dtype": "ScalarType",
}
# For each annotation, the schema's arguments: the suffix that each adds to the parameter's name, and its type.
SPELLINGS: dict[Any, dict[str, str]] = {
    Tensor: {"": "Tensor"},
    Tensor | None: {"": "Tensor?"},
    bool: {"": "bool"},
    int: {"": "int"},
    int | None: {"": "int?"},
    float: {"": "float"},
    float | None: {"": "float?"},
    str: {"": "str"},
    str | None: {"": "str?"},
    torch.dtype | None: {"": "ScalarType?"},
    QuantizedTensor: QUANTIZED,
    Tensor | QuantizedTensor: QUANTIZED,
}
RESULTS = {Tensor: "Tensor", tuple[Tensor, Tensor]: "(Tensor, Tensor)", tuple[Tensor, ...]: "Tensor[]"}


class _Parameter(NamedTuple):
    name: str
    default: Any
    flat_count: int
    """The number of arguments that stand for it in the schema. It is 0 if a schema cannot express its type."""


PARAMETERS: dict[str, list[_Parameter]] = {}


def _flattened(value: Any, count: int) -> list[Any]:
    if isinstance(value, QuantizedTensor):
        return [value.data, value.scale, value.tensor_scale, value.mode, list(value.shape), value.dtype]
    if count == len(QUANTIZED):
        return [value, None, None, None, [], value.dtype]
    return [value] if count == 1 else list(value)


def _spelling(annotation: Any) -> dict[str, str]:
    if hasattr(annotation, "_fields"):  # A named tuple of numbers passes field by field.
        return {f"_{name}": kind.__name__ for name, kind in annotation.__annotations__.items()}
    return SPELLINGS.get(annotation, {})


def _restored(flat: list[Any], annotation: Any) -> Any:
    if len(flat) == 1:
        return flat[0]
    if len(flat) != len(QUANTIZED):
        return annotation(*flat)
    data, scale, tensor_scale, mode, shape, dtype = flat
    return data if mode is None else QuantizedTensor(mode, torch.Size(shape), dtype, data, scale, tensor_scale)


def _register(op: "Op[..., Any]") -> None:
    signature = inspect.signature(op.reference)
    spelled = []
    parameters = PARAMETERS[op.name] = []
    for index, parameter in enumerate(signature.parameters.values()):
        spelling = _spelling(parameter.annotation)
        parameters.append(_Parameter(parameter.name, parameter.default, len(spelling)))
        for ending, kind in spelling.items():
            mutable = "(a!)" if index == op.writes and not ending else ""
            spelled.append(f"{kind}{mutable} {parameter.name}{ending}")

    def run(*flat: Any) -> Any:
        rest = iter(flat)
        arguments = {
            name: _restored([next(rest) for _ in range(count)], signature.parameters[name].annotation)
            for name, _, count in parameters
            if count
        }
        result = op.run(**arguments)
        if op.writes is not None:
            return None
        # The compiler must know the results' strides, and none may be an argument.
        given = tensors_in(flat)
        fresh = [(x.clone() if any(x is other for other in given) else x).contiguous() for x in tensors_in(result)]
        return fresh[0] if isinstance(result, Tensor) else fresh

    def fake(*flat: Any) -> Any:
        with policy(kernels=False, demand=False):
            return run(*flat)

    results = "()" if op.writes is not None else RESULTS[signature.return_annotation]
    written = [] if op.writes is None else [parameters[op.writes].name]
    schema = f"({', '.join(spelled)}) -> {results}"
    torch.library.custom_op(f"zimage::{op.name}", run, mutates_args=written, schema=schema).register_fake(fake)


for _op in OPS.values():
    _register(_op)


def call(op: "Op[..., Any]", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The compiler traces this in place of an op. Calls that the registered op cannot take run the reference."""
    parameters = PARAMETERS[op.name]
    by_keyword = parameters[len(args) :]
    values = [*args, *(kwargs.get(parameter.name, parameter.default) for parameter in by_keyword)]
    keywords = [parameter.name for parameter in by_keyword]
    if any(key not in keywords for key in kwargs) or needs_gradient(*values):
        return op.reference(*args, **kwargs)
    flat = []
    for value, parameter in zip(values, parameters, strict=True):
        if parameter.flat_count:
            flat += _flattened(value, parameter.flat_count)
        elif value is not None:
            return op.reference(*args, **kwargs)
    result = getattr(torch.ops.zimage, op.name)(*flat)
    if op.writes is not None:
        return values[op.writes]
    return tuple(result) if isinstance(result, list) else result
