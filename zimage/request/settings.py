"""How a setting is declared."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from zimage.errors import InputError
from zimage.request.kinds import Kind, Number


@dataclass(frozen=True, eq=False)
class Setting:
    kind: Kind
    help: str
    default: Any = None
    """The value that is used when none is given, unless the model has its own."""
    off: bool = False
    """The default stands for playing no part. It is not recorded, so a new setting changes no older record."""
    needs: str = ""
    """The setting without which this one means nothing."""
    or_needs: str = ""
    """Another setting that will do in the place of `needs`."""
    flag: str = ""
    """The flag's name, with underscores, if it is not the setting's. Where it can, it follows stable-diffusion.cpp."""
    other_flags: tuple[str, ...] = ()
    group: str = ""
    """The heading under which `--help` shows it."""
    flag_offset: int = 0
    """How much more the flag's value is than the setting's."""
    argument: str = ""
    """The name in Python, if it is not the setting's. It is diffusers' where there is one."""
    field: str = ""
    """The name of a column or a JSON field, if it is not the flag's."""
    label: str = ""
    """The name in AUTOMATIC1111's metadata."""
    name: str = ""

    @property
    def needs_one_of(self) -> list[str]:
        return [name for name in (self.needs, self.or_needs) if name]

    @property
    def as_flag(self) -> "Spelling":
        return Spelling(self, f"--{self.flag.replace('_', '-')}", self.flag_offset)

    @property
    def as_field(self) -> "Spelling":
        return Spelling(self, self.field or self.flag, self.flag_offset)

    @property
    def as_argument(self) -> "Spelling":
        return Spelling(self, self.argument)


@dataclass(frozen=True)
class Spelling:
    """One of a setting's names."""

    setting: Setting
    name: str
    offset: int = 0

    @property
    def kind(self) -> Kind:
        kind = self.setting.kind
        if not (self.offset and isinstance(kind, Number)):
            return kind
        return replace(kind, min=kind.min + self.offset, advice=f"{kind.min + self.offset} is off")

    def parse(self, typed: Any) -> Any:
        """Returns the setting's value for what was typed under this name."""
        value = self.kind.parse(self.name, typed)
        return round(value - self.offset, 12) if self.offset else value

    def typed(self, value: Any) -> str:
        """Returns what `parse` reads as this value."""
        if isinstance(value, tuple):
            return ",".join(map(self.typed, value))
        if self.offset:
            value = round(value + self.offset, 12)
        return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def setting(kind: Kind, help: str, **details: Any) -> Any:
    """Declares a field of a `Declared` dataclass. `details` are fields of `Setting`."""
    return dataclasses.field(default=None, metadata={"setting": Setting(kind, help, **details)})


def check_all(checks: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
    """Returns each check's result, or raises one error with every fault."""
    values = {}
    faults = []
    for name, check in checks.items():
        try:
            values[name] = check()
        except InputError as error:
            faults.append(str(error))
    if faults:
        raise InputError(", and ".join(faults))
    return values


@dataclass(frozen=True, kw_only=True)
class Declared:
    """A dataclass whose fields are settings. None means that a setting was not given."""

    @classmethod
    @functools.cache
    def settings(cls) -> dict[str, Setting]:
        found = {field.name: field.metadata["setting"] for field in dataclasses.fields(cls) if field.metadata}
        return {
            name: replace(each, name=name, flag=each.flag or name, argument=each.argument or name)
            for name, each in found.items()
        }

    def given(self) -> dict[str, Any]:
        return {name: value for name in self.settings() if (value := getattr(self, name)) is not None}

    def __post_init__(self) -> None:
        kinds = {name: each.kind for name, each in self.settings().items()}
        checks = {
            name: functools.partial(kinds[name].check, f"`{name}`", value) for name, value in self.given().items()
        }
        for name, value in check_all(checks).items():
            object.__setattr__(self, name, value)

    def to_json(self) -> dict[str, Any]:
        """Returns a form for another process, in which paths are absolute."""
        return {name: self.settings()[name].kind.to_json(value) for name, value in self.given().items()}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        return cls(**{name: cls.settings()[name].kind.from_json(value) for name, value in values.items()})
