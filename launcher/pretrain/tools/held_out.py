"""The rows that a model is scored on."""

from dataclasses import dataclass, replace
from functools import cached_property

from launcher.config.dataset import named_sources
from launcher.data.cache.requests import build_missing
from launcher.data.config import DataConfig
from launcher.data.prepare import prepare_data
from launcher.data.run_data import evaluation_mixture, writing_cache
from launcher.data.sampling.mixture import Mixture
from launcher.data.sampling.pieces import RecordFate
from launcher.data.sources.files import check_source, find_files
from launcher.data.token_files.rows import TokenFileRows
from launcher.data.tokenizers.base import Tokenizer
from launcher.data.wanted import of_the_cache, wanted_rows
from launcher.errors import InputError


@dataclass(frozen=True)
class HeldOut:
    config: DataConfig
    """If it has a checkpoint, these are the rows of that one's run: the records that were held out from it."""
    tokenizer: Tokenizer

    @cached_property
    def rows(self) -> Mixture:
        """Raises InputError if there are none."""
        if self.config.resumed:
            rows = prepare_data(self.config, self.tokenizer).evaluation
        else:
            rows = _without_training_rows(self.config, self.tokenizer)
        if not rows:
            raise InputError("The run has no evaluation data.", "Name some with --eval_data.")
        return rows

    def unpacked(self) -> "HeldOut":
        return replace(self, config=self.config.unpacked())

    @property
    def fingerprint(self) -> list[tuple[str, int]]:
        """Of the records' tokens."""
        return [(stream.rows.summary.hash, stream.rows.tokens) for stream in self.rows.streams]

    @property
    def chat_end_ids(self) -> set[int]:
        """Empty if there are no chats."""
        return {id for stream in self.rows.streams for id in stream.rows.summary.end_ids}

    @property
    def is_share(self) -> bool:
        """Whether any were chosen by eval_share, and so by a hash of their tokens."""
        evaluation = self.config.evaluation
        if evaluation.eval_data or not evaluation.eval_share:
            return False
        return any(stream.rows.summary.notes.get(RecordFate.NOT_CHOSEN) for stream in self.rows.streams)

    @property
    def has_token_files(self) -> bool:
        return any(isinstance(rows, TokenFileRows) for rows in self.rows.sources)

    @property
    def is_limited(self) -> bool:
        """Whether eval_rows leaves any out."""
        return any(stream.row_limit != stream.rows.rows for stream in self.rows.streams)


def _without_training_rows(config: DataConfig, tokenizer: Tokenizer) -> Mixture | None:
    if eval_data := config.evaluation.eval_data:
        for source in named_sources(eval_data, "eval_data", config.data)[0]:  # So that an error names that flag.
            check_source(source)
            find_files(source)
        config = replace(config, data=config.data.model_copy(update={"data": eval_data}))
    with writing_cache(config.cache_dir):
        wanted = wanted_rows(config, tokenizer, lambda _: None).evaluation
        build_missing(of_the_cache(wanted), tokenizer, lambda _: None)
    return evaluation_mixture(wanted, config, tokenizer)[0]
