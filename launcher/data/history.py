"""Going on from a checkpoint's position in the data, also where the sources or their weights have changed."""

import contextlib
import itertools
from dataclasses import replace
from pathlib import Path

from launcher.config.training import BatchSettings
from launcher.data.cache.blocks import CacheError
from launcher.data.cache.index import RowSummary, SourceRows, whole_summary
from launcher.data.cache.requests import rows_folder
from launcher.data.config import DataConfig
from launcher.data.run_data import RunData, fingerprint_of
from launcher.data.sampling.mixture import Mixture, SourceStream, phase_of
from launcher.data.sampling.phases import Position, have_same_shares, lay_out, widened
from launcher.data.sampling.rows import Rows
from launcher.data.token_files.rows import TokenFileRequest, TokenFileRows
from launcher.data.tokenizers.base import Tokenizer
from launcher.data.tokenizers.encode import Tokens
from launcher.errors import InputError
from launcher.runs.manifest import CheckpointManifest, DataHistory, KnownSource, MixturePhase
from launcher.runs.resume import data_has_changed
from launcher.storage import digest

AS_A_NEW_SOURCE = "To add it as a new source beside the others, give it another task_name in a dataset config."
BEGUN_AGAIN = "the data begins again at its first row, and so does the count of each source's tokens"
UNRECORDED = (
    "This checkpoint is of an earlier version, which did not record its sources: to change the mixture without going "
    "back, first let the run save once more with the data as it was."
)


class GoneRows:
    """Of a source that the run has dropped, and that is no longer on disk as it was."""

    def __init__(self, known: KnownSource) -> None:
        self.name, self.rows, self.tokens = known.name, known.rows, known.tokens
        self.summary = RowSummary.of_plain_rows(known.hash, known.rows, known.tokens, known.end_ids)

    def read(self, row: int) -> list[Tokens]:
        raise CacheError(f"The rows of {self.name} are gone.", "Name it as a source again.", retryable=False)

    def highest_id(self) -> int:
        return 0


def continued(data: RunData, config: DataConfig, tokenizer: Tokenizer) -> RunData:
    """`data`, going on from the checkpoint that `config` resumes; or else with the reason why it cannot."""
    resumed = config.resumed
    assert resumed
    history = resumed.data_history or _inferred_history(data, config, resumed)
    try:
        if not history:
            lengths = "lengths" if config.target_length else "max_length"
            raise data_has_changed(resumed.step, f"its records, weights, seed or {lengths}", UNRECORDED)
        if history.row_settings != row_settings_of(config):
            raise data_has_changed(resumed.step, "the seed, a length or packing")
        numbers = _numbers_in(history, data.train.streams, resumed.step)
    except InputError as error:
        return replace(data, refusal=error, changes=(BEGUN_AGAIN,) if config.restart_data else ())
    if config.restart_data and history.fingerprint != data.fingerprint:
        return replace(data, changes=(BEGUN_AGAIN,))

    asked = dict(zip(numbers, data.train.streams, strict=True))
    streams = [
        asked.get(number) or SourceStream(_reopened(history.sources[number], config, tokenizer), weight=0, passes=0)
        for number in range(max(len(history.sources), max(numbers) + 1))
    ]
    at = Position(resumed.step, resumed.state.rows, config.rows_per_step)
    # After a rollback the history may hold a change that lies ahead. It stands, if the rows up to it can be read.
    is_as_asked = history.asked == _asked(streams, config) and _readable_from(streams, history.phases) <= at.row
    phases = history.phases if is_as_asked else lay_out(streams, history.phases, at)
    train = Mixture(streams, config.seed, phases, readable_from=min(at.row, _readable_from(streams, phases)))
    return replace(data, train=train, keeps_position=True, earlier=history, changes=tuple(_changes(history, train, at)))


def history_of(data: RunData, config: DataConfig) -> DataHistory:
    """For the launch's checkpoints."""
    earlier = data.earlier.sources if data.earlier else []
    return DataHistory(
        sources=[
            earlier[number].model_copy(update={"is_dropped": True}) if stream.is_dropped else _known(stream)
            for number, stream in enumerate(data.train.streams)
        ],
        phases=data.train.phases,
        row_settings=row_settings_of(config),
        asked=_asked(data.train.streams, config),
        fingerprint=data.fingerprint,
    )


def origin_of(data: RunData, config: DataConfig) -> str:
    """The same for all checkpoints whose rows are of one history, and so can be rolled back to from each other."""
    if not config.resumed:
        return data.fingerprint
    return config.resumed.data if data.earlier else digest([config.resumed.data, data.fingerprint])


def _known(stream: SourceStream) -> KnownSource:
    rows = stream.rows
    return KnownSource(
        name=rows.name,
        path=stream.path,
        hash=rows.summary.hash,
        rows=rows.rows,
        tokens=rows.tokens,
        end_ids=rows.summary.end_ids,
        row_index=rows.prefix.name if isinstance(rows, SourceRows) else "",
        token_files=rows.request.to_json() if isinstance(rows, TokenFileRows) else None,
    )


def row_settings_of(config: DataConfig) -> str:
    return digest([config.seed, config.max_length, config.data.packing, config.target_length])


def _asked(streams: list[SourceStream], config: DataConfig) -> str:
    has_schedule = any(stream.later_weights for stream in streams)
    wishes = [[stream.weight, stream.later_weights, stream.row_limit] for stream in streams]
    return digest([wishes, config.rows_per_step if has_schedule else None])


def _is_same(known: KnownSource, rows: Rows) -> bool:
    return (known.hash, known.rows, known.tokens) == (rows.summary.hash, rows.rows, rows.tokens)


def _numbers_in(history: DataHistory, streams: list[SourceStream], step: int) -> list[int]:
    """Each stream's place among the run's sources; a new one gets the next. Raises if the run cannot go on."""
    free = dict(enumerate(history.sources))
    numbers: dict[int, int] = {}
    for needs_name in (True, False):  # What has only been renamed is the same source.
        for place, stream in enumerate(streams):
            fitting = (
                number
                for number, known in free.items()
                if _is_same(known, stream.rows) and (known.name == stream.rows.name or not needs_name)
            )
            if place not in numbers and (number := next(fitting, None)) is not None:
                numbers[place] = number
                del free[number]
    for (place, stream), known in itertools.product(enumerate(streams), free.values()):
        if stream.rows.name == known.name or (place not in numbers and stream.path and stream.path == known.path):
            what = f"{known.name} has other content ({known.tokens:,} tokens then, {stream.rows.tokens:,} now)"
            raise data_has_changed(step, what, AS_A_NEW_SOURCE if numbers else "")
    if not numbers:
        names = ", ".join(known.name for known in history.sources if not known.is_dropped)
        raise data_has_changed(step, f"it has none of the sources that it had ({names})")
    added = itertools.count(len(history.sources))
    return [numbers[place] if place in numbers else next(added) for place in range(len(streams))]


def _inferred_history(data: RunData, config: DataConfig, resumed: CheckpointManifest) -> DataHistory | None:
    """Before version 3 a checkpoint had one fingerprint of all sources, which some of the present ones may give."""
    now = [replace(stream, later_weights=()) for stream in data.train.streams]
    candidates = [*(now[:count] for count in range(len(now), 1, -1)), *([stream] for stream in now)]
    streams = next((one for one in candidates if fingerprint_of(one, config) == resumed.data), None)
    if not streams:
        return None
    if resumed.mixture:
        phase = MixturePhase(**dict(resumed.mixture), step=0, weights=[stream.weight for stream in streams])
    else:
        epochs = BatchSettings.from_values(resumed.settings).epochs
        phase = phase_of([stream.for_epochs(epochs) for stream in streams], 0)
    return DataHistory(
        sources=[_known(stream) for stream in streams],
        phases=[phase],
        row_settings=row_settings_of(config),
        asked="",
        fingerprint=resumed.data,
    )


def _reopened(known: KnownSource, config: DataConfig, tokenizer: Tokenizer) -> Rows:
    rows: Rows | None = None
    if known.token_files:
        with contextlib.suppress(InputError):
            request = TokenFileRequest.model_validate(known.token_files | {"name": known.name})
            rows = TokenFileRows(request, config, tokenizer)
    else:
        prefix = Path(rows_folder(config.cache_dir), known.row_index)
        summary = whole_summary(prefix)
        rows = SourceRows(known.name, prefix, summary) if summary else None
    return rows if rows and _is_same(known, rows) else GoneRows(known)


def _readable_from(streams: list[SourceStream], phases: list[MixturePhase]) -> int:
    gone = [number for number, stream in enumerate(streams) if isinstance(stream.rows, GoneRows)]
    ends = [after.first_row for phase, after in itertools.pairwise(phases) if any(phase.weights[n] for n in gone)]
    return max([phases[0].first_row, *ends])


def _changes(history: DataHistory, train: Mixture, at: Position) -> list[str]:
    """A line for each source of which the launch asks something else than the last did."""
    earlier = Mixture(train.streams, train.seed, [widened(phase, len(train.streams)) for phase in history.phases])
    before, now = earlier.phase_at(at.row), train.phase_at(at.row)
    lines = []
    for number, name in enumerate(train.tasks):
        known = history.sources[number] if number < len(history.sources) else None
        old, new = f"{before.shares[number]:.1%}", f"{now.shares[number]:.1%}"
        if known and known.name != name:
            lines.append(f"the source {known.name} is now called {name}")
        if train.streams[number].is_dropped:
            lines += [f"{name} is dropped"] if known and not known.is_dropped else []
        elif not known or known.is_dropped:
            lines.append(f"{name} is {'taken up again' if known else 'added'}, with {new} of the tokens")
        elif old != new:
            lines.append(f"{name} {old} -> {new} of the tokens")
    ahead, planned = ([one for one in mixture.phases if one.first_row > at.row] for mixture in (earlier, train))
    is_same_plan = [one.step for one in ahead] == [one.step for one in planned] and all(
        map(have_same_shares, ahead, planned)
    )
    if not is_same_plan:
        steps = ", ".join(str(phase.step) for phase in planned)
        lines.append(
            f"the mixture now changes after step {steps}" if planned else "the mixture no longer changes later"
        )
    return lines
