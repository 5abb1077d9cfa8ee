"""The config file and the variables, as defaults for the server's own flags."""

from typing import Any

import typer

from zimage.cli.defaults import SERVER_FLAGS, read_defaults
from zimage.cli.options import GroupedCommand
from zimage.errors import InputError


class ServeCommand(GroupedCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        defaults = {name: default for name, default in read_defaults().items() if name in SERVER_FLAGS}
        ctx.default_map = {name: default.typed for name, default in defaults.items()}
        if origins := defaults.get("allow_origin"):
            ctx.default_map["allow_origin"] = origins.parts

        def is_default(name: str) -> bool:
            return getattr(ctx.get_parameter_source(name), "name", "") == "DEFAULT_MAP"

        try:
            rest = super().parse_args(ctx, args)
        except typer.BadParameter as error:
            if error.param and is_default(name := error.param.name or ""):
                raise InputError(f"{name} in {defaults[name].origin}: {error.message}") from None
            raise
        if is_default("ray_address") and ctx.params["replicas"] is None:
            ctx.params["ray_address"] = None
        return rest
