"""The layers that a config builds. Ours follow the config, so they do not have what a script changes in these."""

from collections.abc import Mapping
from typing import Any

import torch
from diffusers import ZImageTransformer2DModel

from zimage.hosts.guest import Unsupported

# These change no result of a step without gradients. The stock dropouts drop nothing.
WITHOUT_EFFECT = ("training", "gradient_checkpointing")


class StockLayers:
    def __init__(self, config: Any) -> None:
        with torch.device("meta"):
            built = ZImageTransformer2DModel.from_config(config)
        layers = dict(built.named_modules()) | {"rope_embedder": built.rope_embedder}
        self.classes = {path: type(layer) for path, layer in layers.items()}
        self.settings = {path: _settings_of(layer) for path, layer in layers.items()}

    def require_same(self, layers: Mapping[str, object]) -> None:
        """`layers` are by their paths. The transformer itself has the path "", and may be of a subclass."""
        for path, layer in layers.items():
            if path and type(layer) is not self.classes.get(path):
                raise Unsupported(f"the {type(layer).__name__} at {path}")
            settings = self.settings[path].items()
            if not settings <= vars(layer).items():
                name = next(name for name, value in settings if vars(layer).get(name) != value)
                raise Unsupported(f"the changed {name} of {path or 'the transformer'}")


def _settings_of(layer: object) -> dict[str, object]:
    return {
        name: value
        for name, value in vars(layer).items()
        if isinstance(value, int | float | str | tuple | list) and not (name.startswith("_") or name in WITHOUT_EFFECT)
    }
