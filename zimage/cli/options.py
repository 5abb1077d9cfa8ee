"""Flags, made from the declarations of the settings."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Annotated, Any

from typer import Option
from typer.core import TyperCommand

from zimage.errors import InputError
from zimage.request.kinds import Choice, Integer, Switch
from zimage.request.model import ModelSpec
from zimage.request.settings import Declared, Setting, check_all
from zimage.service.cluster import RayOptions

Command = Callable[..., None]
NoMetadata = Annotated[
    bool, Option("--no-metadata", help="Keep the prompt and settings out of the pictures.", rich_help_panel="Output")
]
RayAddress = Annotated[
    str | None,
    Option(metavar="HOST:PORT", help="A running Ray cluster. [default: this machine]", rich_help_panel="Many pictures"),
]
IMITATED_SMS = Choice.of(("75", "80", "86", "89"))
AsSm = Annotated[
    str | None, Option(metavar="75|80|86|89", help="Run an older card's code on this one. The times stay this card's.")
]
AsJson = Annotated[bool, Option("--json", help="Print one object.")]

GROUPS = ("Picture", "Output", "Exploring", "Photos", "Guidance", "Sampling", "Many pictures", "Model", "Options")


class GroupedCommand(TyperCommand):
    """Its help has a heading for each task. Typer does that only through Rich, which is slow to import."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for group in GROUPS:
            own = (
                each for each in self.get_params(ctx) if (getattr(each, "rich_help_panel", None) or "Options") == group
            )
            with formatter.section(group):
                formatter.write_dl([record for each in own if (record := each.get_help_record(ctx))])


def with_flags(
    declared: type[Declared], only: Collection[str] | None = None, without: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Gives a command a flag for each setting, in place of its parameter of the type `declared`."""
    settings = [each for name, each in declared.settings().items() if name in (only or [name]) and name not in without]

    def decorate(command: Command) -> Command:
        parameters = list(inspect.signature(command).parameters.values())
        [replaced] = [parameter for parameter in parameters if parameter.annotation is declared]

        @functools.wraps(command)
        def parse_and_run(**arguments: Any) -> None:
            typed = {each: arguments.pop(each.name) for each in settings}
            parsers = {
                s.name: functools.partial(s.as_flag.parse, text) for s, text in typed.items() if text is not None
            }
            command(**arguments, **{replaced.name: declared(**check_all(parsers))})

        at = parameters.index(replaced)
        parameters[at : at + 1] = (
            _parameter(each, each.group or ("Model" if declared is ModelSpec else "Picture")) for each in settings
        )
        # Typer reads both.
        parse_and_run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        parse_and_run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return parse_and_run

    return decorate


def _parameter(setting: Setting, group: str) -> inspect.Parameter:
    if isinstance(setting.kind, Switch):
        flag = setting.as_flag.name
        switch = Option(
            f"{flag}/--no-{flag.removeprefix('--')}", help=setting.help, show_default=False, rich_help_panel=group
        )
        return keyword(setting.name, Annotated[bool | None, switch])
    names = setting.as_flag.name, *setting.other_flags
    option = Option(*names, metavar=setting.kind.metavar, help=setting.help, show_default=False, rich_help_panel=group)
    annotation = Annotated[list[str] | None, option] if setting.kind.repeats else Annotated[str | None, option]
    return keyword(setting.name, annotation)


def keyword(name: str, annotation: object) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def with_parameters(wrapper: Command, added: list[inspect.Parameter]) -> Command:
    """Shows Typer the wrapped command's parameters, and then these."""
    signature = inspect.signature(wrapper)
    wrapper.__signature__ = signature.replace(parameters=[*signature.parameters.values(), *added])  # type: ignore[attr-defined]
    return wrapper


def ray_options(flag: str, count: int | None, address: str | None) -> RayOptions | None:
    if count is not None:
        return RayOptions(Integer(1, 10_000, "give the number of GPUs").check(flag, count), address)
    if address:
        raise InputError(f"--ray-address is used only with {flag}; give that too")
    return None


def with_imitation(command: Command) -> Command:
    """Gives a command `--as-sm`."""

    @functools.wraps(command)
    def imitate_and_run(as_sm: str | None = None, **arguments: Any) -> None:
        if as_sm is None:
            return command(**arguments)
        sm = int(IMITATED_SMS.parse("--as-sm", as_sm))
        from zimage.cuda.card import imitating

        with imitating(sm):
            return command(**arguments)

    return with_parameters(imitate_and_run, [keyword("as_sm", AsSm)])
