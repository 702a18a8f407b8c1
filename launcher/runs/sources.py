"""sources.json: what each source has given to a run so far, and how the mixture has changed."""

from launcher import formats
from launcher.storage import Record, RecordFile


class SourceUse(Record):
    """The fields of each source in `fmlaunch status ID --json`."""

    name: str
    tokens: int
    """Trained on."""
    epochs: float
    """Passes over its rows, with any that were skipped."""
    share: float
    """Of the tokens that are drawn now. 0 if it was dropped, or is used up."""


class MixtureChange(Record):
    step: int
    """The steps before it."""
    shares: dict[str, float]
    """By source."""


class SourcesReport(RecordFile):
    FORMAT = formats.SOURCES

    step: int
    sources: list[SourceUse]
    mixtures: list[MixtureChange]
    """From the first, and with those that a schedule has still to bring."""
