"""Flags, made from the declarations of the settings."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import click

from zimage.errors import InputError
from zimage.request.kinds import Choice, Integer, Switch
from zimage.request.model import ModelSpec
from zimage.request.settings import Declared, Setting, check_all
from zimage.service.cluster import RayOptions

Command = Callable[..., None]
Decorator = Callable[[Command], Command]

IMITATED_SMS = Choice.of(("75", "80", "86", "89"))
GROUPS = ("Picture", "Output", "Exploring", "Photos", "Guidance", "Sampling", "Many pictures", "Model", "Options")


class GroupedOption(click.Option):
    def __init__(self, *arguments: Any, group: str, **details: Any) -> None:
        super().__init__(*arguments, **details)
        self.group = group


class GroupedCommand(click.Command):
    """Its help has a heading for each task."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for group in GROUPS:
            own = (each for each in self.get_params(ctx) if getattr(each, "group", "Options") == group)
            with formatter.section(group):
                formatter.write_dl([record for each in own if (record := each.get_help_record(ctx))])


def option(group: str, *names: str, **details: Any) -> Decorator:
    return click.option(*names, cls=GroupedOption, group=group, **details)


no_metadata = option("Output", "--no-metadata", is_flag=True, help="Keep the prompt and settings out of the pictures.")
ray_address = option(
    "Many pictures", "--ray-address", metavar="HOST:PORT", help="A running Ray cluster. [default: this machine]"
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one object.")


def with_flags(
    parameter: str, declared: type[Declared], only: Collection[str] | None = None, without: Collection[str] = ()
) -> Decorator:
    """Gives a command a flag for each setting. They reach it together, as its `parameter` of the type `declared`."""
    settings = [each for name, each in declared.settings().items() if name in (only or [name]) and name not in without]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def parse_and_run(**arguments: Any) -> None:
            typed = {each: arguments.pop(each.name) for each in settings}
            parsers = {
                each.name: functools.partial(each.as_flag.parse, text)
                for each, text in typed.items()
                if text not in (None, ())
            }
            command(**arguments, **{parameter: declared(**check_all(parsers))})

        for each in reversed(settings):
            _flag(each, each.group or ("Model" if declared is ModelSpec else "Picture"))(parse_and_run)
        return parse_and_run

    return decorate


def _flag(setting: Setting, group: str) -> Decorator:
    flag, kind = setting.as_flag.name, setting.kind
    if isinstance(kind, Switch):
        return option(group, f"{flag}/--no-{flag.removeprefix('--')}", setting.name, default=None, help=setting.help)
    names = flag, *setting.other_flags, setting.name
    return option(group, *names, metavar=kind.metavar, multiple=kind.repeats, help=setting.help)


def ray_options(flag: str, count: int | None, address: str | None) -> RayOptions | None:
    if count is not None:
        return RayOptions(Integer(1, 10_000, "give the number of GPUs").check(flag, count), address)
    if address:
        raise InputError(f"--ray-address is used only with {flag}; give that too")
    return None


def with_imitation(command: Command) -> Command:
    """Gives a command `--as-sm`."""

    @click.option(
        "--as-sm",
        metavar=IMITATED_SMS.metavar,
        help="Run an older card's code on this one. The times stay this card's.",
    )
    @functools.wraps(command)
    def imitate_and_run(as_sm: str | None, **arguments: Any) -> None:
        if as_sm is None:
            return command(**arguments)
        sm = int(IMITATED_SMS.parse("--as-sm", as_sm))
        from zimage.cuda.card import imitating

        with imitating(sm):
            return command(**arguments)

    return imitate_and_run
