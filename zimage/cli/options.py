"""Flags, made from the declarations of the settings."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from zimage.errors import InputError
from zimage.files import STDIN, read_input
from zimage.notices import quietly
from zimage.request.inputs import MAX_IMAGE_BYTES, ImageKind, InputImage
from zimage.request.kinds import Choice, Integer, Switch
from zimage.request.model import ModelSpec
from zimage.request.settings import Declared, Setting, check_all
from zimage.service.cluster import RayOptions

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]

IMITATED_SMS = Choice.of(("75", "80", "86", "89"))
GROUPS = ("Picture", "Output", "Exploring", "Photos", "Guidance", "Sampling", "Many pictures", "Model", "Options")


def make_typer(**details: Any) -> typer.Typer:
    """Help and errors are plain text: Rich would cut long flags short, and read `[default: 8]` as markup."""
    context_settings = {"help_option_names": ["-h", "--help"]}
    return typer.Typer(context_settings=context_settings, rich_markup_mode=None, **details)


class GroupedCommand(TyperCommand):
    """Its help has a heading for each task, and a flag's value may be optional."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Typer cannot leave a value out, so such a flag is given an empty one here."""
        with_values = [each for each in self.params if isinstance(each, TyperOption) and not each.is_flag]
        metavars = {flag: each.metavar or "" for each in with_values for flag in each.opts}
        completed, is_value = [], False
        for argument, following in zip(args, [*args[1:], "-"], strict=False):
            takes_value = not is_value and argument in metavars
            is_bare = takes_value and metavars[argument].startswith("[") and following.startswith("-")
            completed.append(f"{argument}=" if is_bare else argument)
            is_value = takes_value and not is_bare
        return super().parse_args(ctx, completed)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for group in GROUPS:
            own = [
                each for each in self.get_params(ctx) if (getattr(each, "rich_help_panel", "") or "Options") == group
            ]
            if lines := [line for each in own if (line := each.get_help_record(ctx))]:
                with formatter.section(group):
                    formatter.write_dl(lines)


def option(*names: str, group: str = "Options", **details: Any) -> Any:
    """The help states any default in its own words."""
    details.setdefault("show_default", False)
    return typer.Option(*names, rich_help_panel=group, **details)


def choice_option(*names: str, choice: Choice, **details: Any) -> Any:
    """The value stays text, for `choice.parse` to check."""
    return option(*names, metavar=choice.metavar, autocompletion=lambda: list(choice.titles), **details)


NoMetadata = Annotated[
    bool,
    option(
        "--no-metadata",
        "--disable-image-metadata",
        group="Output",
        help="Keep the prompt and settings out of the pictures.",
    ),
]
RayAddress = Annotated[
    str | None,
    option(group="Many pictures", metavar="HOST:PORT", help="A running Ray cluster. [default: this machine]"),
]
AsJson = Annotated[bool, option("--json", help="Print one object.")]


def with_flags(
    parameter: str, declared: type[Declared], only: Collection[str] | None = None, without: Collection[str] = ()
) -> Decorator:
    """Gives a command a flag for each setting. They reach it together, as its `parameter` of the type `declared`."""
    names = [name for name in only or declared.settings() if name not in without]
    settings = [each for name, each in declared.settings().items() if name in names]
    usual_group = "Model" if declared is ModelSpec else "Picture"

    def decorate(command: Command) -> Command:
        def parse_and_run(**arguments: Any) -> Any:
            typed = {each: arguments.pop(each.name) for each in settings}
            given = {each: text for each, text in typed.items() if text not in (None, [])}
            values = check_all({each.name: functools.partial(parse_flag, each, text) for each, text in given.items()})
            return command(**arguments, **{parameter: declared(**values)})

        flags = [_flag(each, each.group or usual_group) for each in settings]
        return with_parameters(parse_and_run, command, flags, instead_of=parameter)

    return decorate


def parse_flag(setting: Setting, typed: Any) -> Any:
    if typed == "-" and isinstance(setting.kind, ImageKind):
        return InputImage.from_bytes(read_input(STDIN, MAX_IMAGE_BYTES), str(STDIN))
    return setting.as_flag.parse(typed)


def with_quiet(command: Command) -> Command:
    """Gives a command `--quiet`. Work that it returns to be run later is quiet too."""

    def run_quietly(quiet: bool, **arguments: Any) -> Any:
        with quietly(quiet):
            work = command(**arguments)
        return work and dataclasses.replace(work, quiet=quiet)

    flag = keyword("quiet", bool, option("--quiet", "-q", help="Print only the results, and any error."), default=False)
    return with_parameters(run_quietly, command, [flag])


def with_parameters(
    wrapper: Command, command: Command, added: Iterable[inspect.Parameter], instead_of: str | None = None
) -> Command:
    """Typer reads a function's signature, so the wrapper is given the command's, with these parameters added."""
    parameters = list(inspect.signature(command).parameters.values())
    if instead_of:
        place = [each.name for each in parameters].index(instead_of)
        parameters[place : place + 1] = added
    else:
        parameters += added
    wrapper.__name__, wrapper.__doc__ = command.__name__, command.__doc__
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper


def keyword(name: str, annotation: Any, flag: Any, default: Any = None) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[annotation, flag]
    )


def _flag(setting: Setting, group: str) -> inspect.Parameter:
    flag, kind = setting.as_flag.name, setting.kind
    if isinstance(kind, Switch):
        both = f"{flag}/--no-{flag.removeprefix('--')}"
        return keyword(setting.name, bool | None, option(both, group=group, help=setting.help))
    names = flag, *setting.other_flags
    if isinstance(kind, Choice):
        return keyword(setting.name, str | None, choice_option(*names, choice=kind, group=group, help=setting.help))
    annotation = list[str] | None if kind.repeats else str | None
    return keyword(setting.name, annotation, option(*names, metavar=kind.metavar, group=group, help=setting.help))


def ray_options(flag: str, count: int | None, address: str | None) -> RayOptions | None:
    if count is not None:
        return RayOptions(Integer(1, 10_000, "give the number of GPUs").check(flag, count), address)
    if address:
        raise InputError(f"--ray-address is used only with {flag}; give that too")
    return None


def with_imitation(command: Command) -> Command:
    """Gives a command `--as-sm`."""

    def imitate_and_run(as_sm: str | None, **arguments: Any) -> Any:
        if as_sm is None:
            return command(**arguments)
        sm = int(IMITATED_SMS.parse("--as-sm", as_sm))
        from zimage.cuda.card import imitating

        with imitating(sm):
            return command(**arguments)

    help = "Run an older card's code on this one. The times stay this card's."
    flag = keyword("as_sm", str | None, choice_option("--as-sm", choice=IMITATED_SMS, help=help))
    return with_parameters(imitate_and_run, command, [flag])
