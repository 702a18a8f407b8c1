"""How a setting is declared. Flags, arguments, parsers and the reference page all read these."""

import types
import typing
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.fields import FieldInfo

Role = Literal["wrapper", "trainer", "launcher"]
BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
# Counts end up in int64 tensors and index arithmetic.
LARGEST = 10**15


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=(), defer_build=True)


@dataclass(frozen=True)
class Group:
    """A heading of --help. Calling it declares a setting under that heading."""

    title: str
    role: Role

    def __call__(self, default: Any, help: str, *, old: str | None = None, inert: str = "", **limits: Any) -> Any:
        """`old` marks a key of the wrapper, and is its flag there ("" if it had none of its own).

        `inert` says why the bundled entry point cannot act on the setting.
        """
        role = self.role if old is None else "wrapper"
        extra: dict[str, Any] = {"group": self.title, "role": role, "flag": old, "inert": inert}
        return Field(default, description=help, json_schema_extra=extra, **limits)


@dataclass(frozen=True)
class Spec:
    key: str
    attribute: str
    kind: type | None
    """bool, int, float, str or tuple; None if only the `words` are allowed."""
    words: tuple[str, ...]
    bounds: dict[str, float]
    required: bool
    default: Any
    help: str
    group: str
    role: Role
    flag: str
    inert: str

    @property
    def expects(self) -> str:
        """The allowed values, in words."""
        names = {bool: "True or False", int: "a whole number", float: "a number", str: "text", tuple: "text"}
        limits = " and ".join(f"{BOUNDS[name]} {limit}" for name, limit in self.bounds.items())
        kinds = [names[self.kind] + (f", {limits}" if limits else "")] if self.kind else []
        return ", or ".join(kinds + [", ".join(self.words)] * bool(self.words))


def specs_of(model: type[BaseModel]) -> dict[str, Spec]:
    return {name.rstrip("_"): _spec(name, field) for name, field in model.model_fields.items()}


def _spec(attribute: str, field: FieldInfo) -> Spec:
    is_union = typing.get_origin(field.annotation) in (typing.Union, types.UnionType)
    kind: Any = None
    words, constraints = (), list(field.metadata)
    for member in typing.get_args(field.annotation) if is_union else [field.annotation]:
        if typing.get_origin(member) is typing.Annotated:
            member, inner = typing.get_args(member)
            constraints += inner.metadata
        if typing.get_origin(member) is Literal:
            words = typing.get_args(member)
        elif member is not type(None):
            kind = typing.get_origin(member) or member
    extra = typing.cast(dict[str, Any], field.json_schema_extra or {})
    key = attribute.rstrip("_")
    return Spec(
        key=key,
        attribute=attribute,
        kind=kind,
        words=words,
        bounds={name: getattr(c, name) for c in constraints for name in BOUNDS if hasattr(c, name)},
        required=field.is_required(),
        default=field.default,
        help=field.description or "",
        group=extra.get("group", ""),
        role=extra.get("role", "launcher"),
        flag=extra.get("flag") or f"--{key}",
        inert=extra.get("inert", ""),
    )
