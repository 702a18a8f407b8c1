"""The settings of one launch, each with where it came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property

import launcher
from launcher.config.fields import SettingValue, specs_of
from launcher.config.launching import (
    EntrySettings,
    MachineSettings,
    NameSettings,
    RecoverySettings,
    SchedulerSettings,
    TrackingSettings,
)
from launcher.config.training import JOB_GROUPS
from launcher.config.values import parse_value
from launcher.errors import InputError, shorten
from launcher.storage import Record
from launcher.strenum import StrEnum

# The order is released: an entry point's arguments and the IDs of a sweep's runs follow it.
JOB_SPECS = specs_of(*JOB_GROUPS)
TRAIN_SPECS = specs_of(NameSettings) | JOB_SPECS
SPECS = TRAIN_SPECS | specs_of(EntrySettings, TrackingSettings, MachineSettings, SchedulerSettings, RecoverySettings)
EARLIER_DEFAULTS: dict[str, dict[str, SettingValue]] = {
    "0.1.0": {"use_checkpoint": True, "compile": False, "replicas": 1}
}
"""By release, those that have changed since. Its runs and its queued jobs keep them."""


class Origin(StrEnum):
    DEFAULT = "default"
    FILE = "file"
    CLI = "cli"
    """A flag, or a keyword argument of the API."""
    DERIVED = "derived"


class Layer(IntEnum):
    """The higher wins. The flags of each resume make a further layer above these."""

    DEFAULT = 0
    SITE = 1
    FILE = 2
    FLAGS = 3


@dataclass(frozen=True)
class SourcedValue:
    """A setting's value, and where it came from. Run records and jobs store these fields."""

    value: SettingValue
    source: Origin
    where: str = ""
    """A file and line; or, for a derived value, the reason."""
    layer: int = Layer.DEFAULT


class StoredSettings(Record):
    """Settings as a run record or a job holds them."""

    given: dict[str, SourcedValue]
    extra_args: tuple[str, ...]


class ReportedValue(Record):
    """A setting in JSON output."""

    value: SettingValue
    source: Origin


@dataclass(frozen=True)
class Settings:
    given: Mapping[str, SourcedValue] = field(default_factory=dict)
    """What the user set, in files and by flags. Nothing that is derived ever changes it."""
    derived: Mapping[str, SourcedValue] = field(default_factory=dict)
    """What follows from other settings or from the machine. It takes the place of a given value such as `auto`."""
    extra_args: tuple[str, ...] = ()
    """The words after `--`, for the entry point."""
    warnings: tuple[str, ...] = ()

    def __getitem__(self, key: str) -> SourcedValue:
        return self.derived.get(key) or self.given.get(key) or SourcedValue(SPECS[key].default, Origin.DEFAULT)

    @cached_property
    def values(self) -> dict[str, SettingValue]:
        """All that are not left at their defaults."""
        return {key: one.value for key, one in {**self.given, **self.derived}.items()}

    def text(self, key: str) -> str:
        """The value of a setting that takes text."""
        return str(self[key].value)

    def chosen(self, key: str) -> bool:
        """Whether the user set it, in a file or by a flag."""
        return key in self.given

    def layer(self, key: str) -> int:
        return self.given[key].layer if key in self.given else Layer.DEFAULT

    def describe(self, key: str) -> str:
        """Such as `lr 0.001 (train_configs/8b.json:4)`, for a message."""
        one = self[key]
        return f"{key} {one.value} ({one.where or one.source})"

    # The launcher's own groups. Those of training exist only in a TrainJob, where they are resolved.
    @cached_property
    def names(self) -> NameSettings:
        return NameSettings.from_values(self.values)

    @cached_property
    def entry(self) -> EntrySettings:
        return EntrySettings.from_values(self.values)

    @cached_property
    def tracking(self) -> TrackingSettings:
        return TrackingSettings.from_values(self.values)

    @cached_property
    def machines(self) -> MachineSettings:
        return MachineSettings.from_values(self.values)

    @cached_property
    def scheduler(self) -> SchedulerSettings:
        return SchedulerSettings.from_values(self.values)

    @cached_property
    def recovery(self) -> RecoverySettings:
        return RecoverySettings.from_values(self.values)

    @property
    def bundled(self) -> bool:
        """Whether the bundled entry point will run."""
        return not self.entry.target

    def derive(self, reason: str, **values: SettingValue) -> "Settings":
        """With values that follow from others. One that equals what the user chose is still shown as theirs."""
        derived = dict(self.derived)
        for key, value in values.items():
            if self.chosen(key) and self.given[key].value == value:
                derived.pop(key, None)
            else:
                derived[key] = SourcedValue(value, Origin.DERIVED, reason)
        return replace(self, derived=derived)

    def without(self, *keys: str) -> "Settings":
        """With these back at their defaults."""
        return replace(
            self,
            given={key: one for key, one in self.given.items() if key not in keys},
            derived={key: one for key, one in self.derived.items() if key not in keys},
        )

    def ignoring(self, key: str, reason: str) -> "Settings":
        """Without it, and with a warning that says so."""
        return replace(self.without(key), warnings=(*self.warnings, f"{self.describe(key)} is ignored: {reason}."))

    def report(self) -> dict[str, ReportedValue]:
        return {key: ReportedValue(value=self[key].value, source=self[key].source) for key in SPECS}

    def to_stored(self) -> StoredSettings:
        return StoredSettings(given={**self.given, **self.derived}, extra_args=self.extra_args)

    @classmethod
    def from_stored(cls, stored: StoredSettings, version: str) -> "Settings":
        """`version` is that of the fmlaunch that stored them."""
        given, derived = {}, {}
        for key, one in stored.given.items():
            if key not in SPECS:
                raise _from_another_version(f"the setting {shorten(key)}", version)
            if one.value is not None:
                try:
                    one = replace(one, value=parse_value(SPECS[key], one.value, "stored"))
                except InputError:
                    raise _from_another_version(f"{key} {shorten(one.value)}", version) from None
            if one.source is Origin.DERIVED:
                derived[key] = one
            else:
                given[key] = one
        for key, value in EARLIER_DEFAULTS.get(version, {}).items():
            given.setdefault(key, SourcedValue(value, Origin.DEFAULT, f"the default of fmlaunch {version}"))
        return cls(given, derived, stored.extra_args)


def _from_another_version(what: str, version: str) -> InputError:
    return InputError(
        f"The run was launched by fmlaunch {version} with {what}, which this fmlaunch {launcher.__version__} lacks.",
        "Use the fmlaunch that launched it, or a later one, on every node.",
    )
