"""How a setting is declared. Flags, arguments, validation and the reference page all come from the declaration."""

import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypedDict

from pydantic import BaseModel, ConfigDict, Field
from pydantic.fields import FieldInfo
from typing_extensions import Self

SettingValue = bool | int | float | str | tuple[str, ...] | tuple[float, ...] | None
Role = Literal["wrapper", "trainer", "launcher"]
"""Whom a setting is for: any entry point, as one of the old wrapper's keys; the bundled one; or fmlaunch itself."""

BOUND_WORDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
KIND_WORDS: dict[type, str] = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}


class SettingsGroup(BaseModel):
    """A few settings that one part of the program needs together."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=(), defer_build=True)

    heading: ClassVar[str] = ""
    """Where they stand in --help."""
    role: ClassVar[Role] = "launcher"

    @classmethod
    def from_values(cls, values: Mapping[str, object]) -> Self:
        """The group, from values by key. Keys of other groups are passed over."""
        names = {_key_of(name, field): name for name, field in cls.model_fields.items()}
        return cls.model_validate({name: values[key] for key, name in names.items() if key in values})

    def to_values(self) -> dict[str, SettingValue]:
        return {_key_of(name, field): getattr(self, name) for name, field in type(self).model_fields.items()}


class _Declaration(TypedDict, total=False):
    key: str
    alias: str
    wrapper_flag: str | None
    inert: str
    added: bool


def setting(
    default: SettingValue,
    help: str,
    *,
    key: str = "",
    alias: str = "",
    wrapper_flag: str | None = None,
    inert: str = "",
    added: bool = False,
    **bounds: float,
) -> Any:
    """Declare a field of a group. `bounds` are pydantic's ge, gt, le and lt.

    key: its name in flags and files, where that is not the field's.
    alias: another trainer's name for it, which flags and files may use too.
    wrapper_flag: marks a key of the old wrapper, and is its flag there; "" if it had none of its own.
    inert: why the bundled entry point cannot act on it.
    added: it came after the first release. A config may then already use its name, or a similar one, for
        something else, so such a key is passed over with a warning where it would otherwise be an error.
    """
    declaration = _Declaration(key=key, alias=alias, wrapper_flag=wrapper_flag, inert=inert, added=added)
    options: dict[str, Any] = {"description": help, "json_schema_extra": declaration, **bounds}
    return Field(default, **options)


@dataclass(frozen=True, eq=False)
class FieldSpec:
    """What a declaration says, in the form that help texts and parsers need."""

    key: str
    alias: str
    field: FieldInfo
    kind: type | None
    """bool, int, float or str; None if only the `words` are allowed."""
    is_list: bool
    words: tuple[str, ...]
    bounds: dict[str, float]
    default: SettingValue
    help: str
    heading: str
    role: Role
    flag: str
    """As an entry point gets it."""
    inert: str
    added: bool

    @property
    def expects(self) -> str:
        """The allowed values, in words."""
        choices = []
        if self.kind:
            limits = " and ".join(f"{BOUND_WORDS[name]} {limit}" for name, limit in self.bounds.items())
            choices.append(f"{KIND_WORDS[self.kind]}, {limits}" if limits else KIND_WORDS[self.kind])
        if self.words:
            choices.append(", ".join(self.words))
        return ", or ".join(choices)


def specs_of(*groups: type[SettingsGroup]) -> dict[str, FieldSpec]:
    """By key, in the order of declaration."""
    specs = (_spec(group, name, field) for group in groups for name, field in group.model_fields.items())
    return {spec.key: spec for spec in specs}


def by_any_name(specs: Mapping[str, FieldSpec]) -> dict[str, FieldSpec]:
    """By key, and by alias too."""
    return {**specs, **{spec.alias: spec for spec in specs.values() if spec.alias}}


def _declaration(field: FieldInfo) -> _Declaration:
    return typing.cast(_Declaration, field.json_schema_extra or {})


def _key_of(name: str, field: FieldInfo) -> str:
    return _declaration(field).get("key") or name


def _spec(group: type[SettingsGroup], name: str, field: FieldInfo) -> FieldSpec:
    origin = typing.get_origin(field.annotation)
    if origin is tuple:
        members = typing.get_args(field.annotation)[:1]
    elif origin in (typing.Union, types.UnionType):
        members = typing.get_args(field.annotation)
    else:
        members = (field.annotation,)

    kind, words = None, ()
    constraints = list(field.metadata)
    for member in members:
        if typing.get_origin(member) is typing.Annotated:
            member, inner_field = typing.get_args(member)
            constraints += inner_field.metadata
        if typing.get_origin(member) is Literal:
            words = typing.get_args(member)
        elif member is not type(None):
            kind = member

    key, declaration = _key_of(name, field), _declaration(field)
    wrapper_flag = declaration.get("wrapper_flag")
    return FieldSpec(
        key=key,
        alias=declaration.get("alias", ""),
        field=field,
        kind=kind,
        is_list=origin is tuple,
        words=words,
        bounds={bound: getattr(one, bound) for one in constraints for bound in BOUND_WORDS if hasattr(one, bound)},
        default=None if field.is_required() else field.default,
        help=field.description or "",
        heading=group.heading,
        role=group.role if wrapper_flag is None else "wrapper",
        flag=wrapper_flag or f"--{key}",
        inert=declaration.get("inert", ""),
        added=declaration.get("added", False),
    )
