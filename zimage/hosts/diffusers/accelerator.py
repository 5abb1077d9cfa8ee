"""Takes the place of a diffusers transformer's `forward`."""

import contextlib
import copy
import functools
import inspect
from typing import Any, TypeVar

import torch
from diffusers import ZImageTransformer2DModel
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor

from zimage.errors import CheckpointError, InputError
from zimage.hosts.diffusers.parking import Parking
from zimage.hosts.diffusers.stock_layers import StockLayers
from zimage.hosts.diffusers.survey import Survey
from zimage.hosts.guest import Pacer, Unsupported, fingerprint, tell_if_no_kernels
from zimage.hosts.loras import HostLoras
from zimage.loading.arithmetic import why_unavailable
from zimage.model.dit import Hints
from zimage.notices import tell_once
from zimage.request.dialects import Dialect
from zimage.request.model import ModelSpec
from zimage.transformer import Transformer
from zimage.transformer.transformer import why_not_inputs

Host = TypeVar("Host")
SIGNATURE = inspect.signature(ZImageTransformer2DModel.forward)
# Any other argument must have its default.
HONOURED = ("self", "x", "t", "cap_feats", "return_dict", "controlnet_block_samples", "joint_attention_kwargs")


@Dialect.PYTHON.errors()
def accelerate(pipe: Host, quant: str | None = None, attention: str | None = None) -> Host:
    """Makes a diffusers Z-Image pipeline of any kind, or its transformer, run on zimage's kernels. Returns it.

    `quant` may be "int8" or "fp8", and `attention` may be "int8". Both are faster and less exact. Call it again to
    change them.
    """
    spec = ModelSpec(quant=quant, attention=attention)
    module: Any = getattr(pipe, "transformer", pipe)
    module = getattr(module, "_orig_mod", module)  # torch.compile wraps it.
    if not isinstance(module, ZImageTransformer2DModel):
        raise InputError(
            f"accelerate takes one of diffusers' Z-Image pipelines or its transformer, not {type(pipe).__name__} from "
            f"{type(pipe).__module__.partition('.')[0]}; zimage's own pipeline needs no accelerating"
        )
    if reason := why_unavailable(spec.quant_mode, module.device):
        raise InputError(reason)
    if "_zimage" not in vars(module):
        module._zimage = Accelerator(module)
    module._zimage.start(spec)
    return pipe


class Accelerator:
    def __init__(self, module: Any) -> None:
        # Offloading wraps `forward`, and keeps the function that it calls under this name.
        slot = "_old_forward" if hasattr(module, "_hf_hook") else "forward"
        if getattr(getattr(module, slot), "__func__", None) is not type(module).forward:
            raise InputError("something has replaced the transformer's forward; call accelerate before it does")
        setattr(module, slot, self.forward)
        # diffusers reads a config only to build the layers, so a later change to it has no effect.
        self.config = copy.deepcopy(module.config)
        self.module, self.stock_layers = module, StockLayers(self.config)
        self.parking = Parking(module, self.unload)
        self.unload()

    def start(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.unload()
        with contextlib.suppress(Unsupported):  # The first step says so.
            Survey(self.module, self.stock_layers, 1)
            self.parking.park()

    def unload(self) -> None:
        self.transformer: Transformer | None = None
        self.weights_seen: object = None
        self.loras_seen: object = None
        self.host_loras: HostLoras | None = None
        self.pacer = Pacer()

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model loads its own weights."""
        loaded = "transformer", "weights_seen", "loras_seen", "host_loras"
        return vars(self) | dict.fromkeys(loaded) | {"pacer": Pacer()}

    @torch.compiler.disable
    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        given = SIGNATURE.bind(self.module, *arguments, **keywords).arguments
        try:
            sample = self._step(given)
        except Unsupported as error:
            tell_once(f"zimage cannot run {error}, so diffusers' own code runs, which is slower.")
        else:
            return Transformer2DModelOutput(sample=sample) if given.get("return_dict", True) else (sample,)
        self.unload()
        self.parking.bring_back()
        return type(self.module).forward(self.module, *arguments, **keywords)

    def _step(self, given: dict[str, Any]) -> list[Tensor]:
        _refuse_other_uses(given)
        survey = Survey(self.module, self.stock_layers, (given.get("joint_attention_kwargs") or {}).get("scale", 1))
        latents, times, texts = [each[:, 0] for each in given["x"]], given["t"], given["cap_feats"]
        hints = given.get("controlnet_block_samples") or {}
        if torch.is_grad_enabled():
            inputs = (*latents, times, *texts, *hints.values(), *self.module.parameters())
            if any(each.requires_grad for each in inputs):
                raise Unsupported("a step that needs gradients")
        with torch.no_grad():
            transformer = self._up_to_date(survey)
            times = times.reshape(-1).expand(len(latents))
            if fault := why_not_inputs(transformer.config, latents, times, texts):
                raise Unsupported(f"this step, since {fault}")
            controls = [functools.partial(_hints, transformer, hints, index) for index in range(len(latents))]
            directions = transformer(latents, times, texts, controls if hints else None)
        self.pacer.wait_for_previous_step(transformer.device)
        return [each[:, None] for each in directions]

    def _up_to_date(self, survey: Survey) -> Transformer:
        """Returns our transformer, with the weights and the LoRAs that the stock one has now."""
        # Reading the pad tokens' values would make the host wait for the GPU. No LoRA changes them.
        pad_tokens = [(id(each), each._version) for each in self.module.parameters(False) if not each.is_inference()]
        weights = pad_tokens, fingerprint([each for name, each in survey.weights.items() if "." in name])
        if self.transformer is None or weights != self.weights_seen:
            self.unload()
            pad_token = self.parking.pad_token
            options = {"device": pad_token.device, "dtype": pad_token.dtype}
            options |= {"quant": self.spec.quant, "attention": self.spec.attention}
            try:
                transformer = Transformer.from_tensors(survey.weights, self.config, **options)
            except CheckpointError as error:
                raise Unsupported(f"this transformer ({error})") from None
            tell_if_no_kernels(transformer.device)
            self.parking.park()
            self.transformer, self.weights_seen = transformer, weights
        adapters = survey.adapters
        loras = [each.scaling for each in adapters], fingerprint([one for each in adapters for one in each.tensors])
        if loras != self.loras_seen:
            self.loras_seen = None
            self.host_loras = self.host_loras or HostLoras(self.transformer.part)
            self.transformer.use_loras(self.host_loras.convert(each.as_change() for each in adapters))
            self.loras_seen = loras
        return self.transformer


def _refuse_other_uses(given: dict[str, Any]) -> None:
    for name, value in given.items():
        if name not in HONOURED and value != SIGNATURE.parameters[name].default:
            raise Unsupported(f"a step with {name}")
    if not all(isinstance(each, Tensor) and each.ndim == 4 and each.shape[1] == 1 for each in given["x"]):
        raise Unsupported("a step with several frames or reference pictures")


def _hints(transformer: Transformer, samples: dict[int, Tensor], picture: int, image: Tensor, rope: Tensor) -> Hints:
    """diffusers' ControlNet has made what to add after some layers, [pictures, the most tokens, dim] each."""
    config = transformer.config
    for_layers = (
        samples[layer][picture, : len(rope)].to(image.dtype) if layer in samples else None
        for layer in range(config.layers)
    )
    return Hints([None] * config.refiner_layers, lambda *_: for_layers)
