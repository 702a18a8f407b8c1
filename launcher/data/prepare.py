"""From a launch's settings to its rows, tokenising and packing only what the cache lacks."""

from dataclasses import replace

from launcher.data.cache.requests import build_missing
from launcher.data.cache.workers import OnProgress
from launcher.data.config import DataConfig
from launcher.data.first_rules import first_rows, is_cached, is_corrected
from launcher.data.history import continued, row_settings_of
from launcher.data.run_data import RunData, open_rows, writing_cache
from launcher.data.sampling.mixture import Mixture
from launcher.data.sampling.phases import Position, lay_out
from launcher.data.tokenizers.base import Tokenizer
from launcher.data.wanted import WantedRows, wanted_rows
from launcher.errors import InputError
from launcher.formats import DATA_RULES
from launcher.retry import retrying
from launcher.runs.manifest import CheckpointManifest

CORRECTED = "This run was begun before a correction to how its data becomes tokens"
ON_OLD_TOKENS = (
    f"{CORRECTED}. It goes on with the tokens that it had, from the cache. "
    "--restart_data True would take the corrected ones, from their first row."
)
ON_CORRECTED_TOKENS = (
    f"{CORRECTED}, and the cache no longer has the tokens that it had. It goes on with the corrected ones from the "
    "same row, so some records may come twice and others not at all."
)
# A run whose rows are other than it had, but for a correction, has the same values of these.
SETTINGS_OF_ROWS = ("data", "src_txt", "tgt_txt", "stage")


def prepare_data(config: DataConfig, tokenizer: Tokenizer, on_progress: OnProgress = lambda _: None) -> RunData:
    """The run's rows, from the cache. Every rank may call this at once; they share what has to be built."""
    return retrying(lambda: _prepare(config, tokenizer, on_progress), "read the data or its cache")


def _prepare(config: DataConfig, tokenizer: Tokenizer, on_progress: OnProgress) -> RunData:
    resumed = config.resumed
    if resumed:
        DATA_RULES.check(resumed.data_rules, f"The checkpoint of step {resumed.step}")
    first = first_rows(config, tokenizer) if resumed and resumed.data_rules == 1 and not config.restart_data else None
    if resumed and first and is_cached(first):
        old = continued(_built(first, config, tokenizer, on_progress), config, tokenizer)
        if not old.keeps_position and may_have_been_unpacked(config) and first.unpacked().is_built():
            return prepare_data(config.unpacked(), tokenizer, on_progress)
        if old.keeps_position and _is_outdated(first, config, tokenizer, on_progress):
            return replace(old, rules=1, warnings=(ON_OLD_TOKENS,))
        first = None  # They are not what it had, so no correction explains a change.

    with writing_cache(config.cache_dir):
        wanted = wanted_rows(config, tokenizer, on_progress)
    data = _built(wanted, config, tokenizer, on_progress)
    if not resumed:
        return data
    data = continued(data, config, tokenizer)
    may_be_corrected = data.refusal and first and _has_same_settings(config, resumed, data)
    if first and may_be_corrected and is_corrected(first, wanted, tokenizer, on_progress):
        streams, at = data.train.streams, Position(resumed.step, resumed.state.rows, config.rows_per_step)
        train = Mixture(streams, config.seed, lay_out(streams, [], at))
        return replace(data, train=train, keeps_position=True, refusal=None, warnings=(ON_CORRECTED_TOKENS,))
    return data


def check_position(data: RunData, config: DataConfig) -> None:
    """Raises if the run is to go on from a row of other data."""
    if data.refusal and not config.restart_data:
        raise data.refusal


def may_have_been_unpacked(config: DataConfig) -> bool:
    """A model whose documents would see each other gets a row for each, which only its trainer finds out."""
    resumed = config.resumed
    if not (config.data.packing and resumed and resumed.settings["packing"]):
        return False
    return not resumed.data_history or resumed.data_history.row_settings == row_settings_of(config.unpacked())


def _built(wanted: WantedRows, config: DataConfig, tokenizer: Tokenizer, on_progress: OnProgress) -> RunData:
    with writing_cache(config.cache_dir):
        build_missing(wanted.requests, tokenizer, on_progress)
    return open_rows(wanted, config, tokenizer)


def _is_outdated(first: WantedRows, config: DataConfig, tokenizer: Tokenizer, on_progress: OnProgress) -> bool:
    """Whether today's rules would ask the cache for other rows than these."""
    try:
        with writing_cache(config.cache_dir):
            todays = wanted_rows(config, tokenizer, on_progress)
    except InputError:  # They refuse the data.
        return True
    return [request.prefix for request in todays.requests] != [request.prefix for request in first.requests]


def _has_same_settings(config: DataConfig, resumed: CheckpointManifest, data: RunData) -> bool:
    now = config.data.model_dump(include=set(SETTINGS_OF_ROWS)) | {"seed": config.seed, "max_length": config.max_length}
    history = resumed.data_history
    has_same_names = not history or [source.name for source in history.sources] == data.train.tasks
    return has_same_names and all(resumed.settings[key] == value for key, value in now.items())
