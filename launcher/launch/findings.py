"""What planning notices on its way. It ends up in the plan, and no later step of the planning reads it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from launcher.config.fields import SettingValue
from launcher.errors import LaunchError


@dataclass(frozen=True)
class Problem:
    """Something that stops a launch. A dry run only warns, since it may be meant for another machine."""

    error: LaunchError
    certain: bool = False
    """No other machine would do better, so a dry run refuses too."""


@dataclass(frozen=True)
class PlanWarning:
    text: str
    about_this_node: bool = False
    """Whether only this machine could notice it. The launch has already shown the others."""


@dataclass(frozen=True)
class Derivation:
    key: str
    value: SettingValue
    reason: str


@dataclass
class Findings:
    derivations: list[Derivation] = field(default_factory=list)
    warnings: list[PlanWarning] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    def derive(self, reason: str, **values: SettingValue) -> None:
        """Note what these settings came to, and why, to show it to the user and to templates."""
        self.derivations += [Derivation(key, value, reason) for key, value in values.items()]

    def warn(self, *texts: str, about_this_node: bool = False) -> None:
        self.warnings += [PlanWarning(text, about_this_node) for text in texts]

    def block(self, error: LaunchError, certain: bool = False) -> None:
        self.problems.append(Problem(error, certain))

    @contextlib.contextmanager
    def collecting(self, certain: bool = False) -> Iterator[None]:
        """An error in the block becomes a problem, so that all problems can be reported at once."""
        try:
            yield
        except LaunchError as error:
            self.block(error, certain)
