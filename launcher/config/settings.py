"""The merged settings of one launch, each with where it came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

from launcher.config.fields import Frozen, specs_of
from launcher.config.launching import LaunchSettings
from launcher.config.training import TrainSettings
from launcher.config.values import parse_value
from launcher.errors import InputError
from launcher.storage import Json

TRAIN_SPECS = specs_of(TrainSettings)
SPECS = {**TRAIN_SPECS, **specs_of(LaunchSettings)}

Source = Literal["default", "file", "cli", "derived"]
Model = TypeVar("Model", bound=Frozen)
DEFAULT, SITE, FILE, FLAGS = range(4)


@dataclass(frozen=True)
class Given:
    value: Any
    source: Source
    where: str = ""
    """A file and line; or, for a derived value, the reason."""
    layer: int = DEFAULT


def build(model: type[Model], values: Mapping[str, Any]) -> Model:
    """`values` have been through `parse_value`. Building pydantic's validator too would slow each dry run."""
    own = {name: values[key] for name in model.model_fields if (key := name.rstrip("_")) in values}
    return model.model_construct(**own)


@dataclass(frozen=True)
class Settings:
    given: Mapping[str, Given] = field(default_factory=dict)
    """Every value that is not simply the built-in default."""
    extra_args: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    refusals: tuple[InputError, ...] = ()
    """What a dry run may show, but a launch must not do."""

    @cached_property
    def train(self) -> TrainSettings:
        return build(TrainSettings, {key: given.value for key, given in self.given.items()})

    @cached_property
    def launch(self) -> LaunchSettings:
        return build(LaunchSettings, {key: given.value for key, given in self.given.items()})

    @property
    def bundled(self) -> bool:
        """Whether the bundled entry point will run."""
        return not self.launch.entry

    def __getitem__(self, key: str) -> Given:
        return self.given.get(key) or Given(SPECS[key].default, "default")

    def chosen(self, key: str) -> bool:
        """Whether the user set it, in a file or by a flag."""
        return self[key].source in ("file", "cli")

    def describe(self, key: str) -> str:
        given = self[key]
        return f"{key} {given.value} ({given.where or given.source})"

    def derive(self, reason: str, **values: Any) -> "Settings":
        """Set values that follow from others. A value that the user already chose stays theirs."""
        derived = {
            key: Given(value, "derived", reason)
            for key, value in values.items()
            if not (self.chosen(key) and self[key].value == value)
        }
        return replace(self, given={**self.given, **derived})

    def without(self, *keys: str) -> "Settings":
        return replace(self, given={key: given for key, given in self.given.items() if key not in keys})

    def warn(self, *warnings: str) -> "Settings":
        return replace(self, warnings=(*self.warnings, *warnings))

    def report(self) -> Json:
        return {key: {"value": self[key].value, "source": self[key].source} for key in SPECS}

    def to_json(self) -> Json:
        return {
            "given": {key: vars(given) for key, given in self.given.items()},
            "extra_args": self.extra_args,
        }

    @classmethod
    def from_json(cls, stored: Json) -> "Settings":
        given = {}
        for key, item in stored["given"].items():
            value = item["value"] if item["value"] is None else parse_value(SPECS[key], item["value"], "stored")
            given[key] = Given(**{**item, "value": value})
        return cls(given, tuple(stored["extra_args"]))
