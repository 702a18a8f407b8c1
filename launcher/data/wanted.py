"""Which rows a run asks of the cache: each source's for training, and those for evaluation."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from launcher.config.dataset import DataSource, named_sources, training_sources
from launcher.data.cache.audit import unchanged_keys
from launcher.data.cache.build import TokenRecipe
from launcher.data.cache.index import RowLayout
from launcher.data.cache.keys import first_rules_key, token_key
from launcher.data.cache.requests import RowRequest
from launcher.data.cache.workers import OnProgress
from launcher.data.config import DataConfig
from launcher.data.pairs import closing_tokens, pair_documents
from launcher.data.sampling.pieces import CuttingRules, PairRules
from launcher.data.sources.examples import PromptAndAnswer
from launcher.data.sources.files import SourceFiles, check_source, find_files, left_out_notes
from launcher.data.sources.left_out import some_of
from launcher.data.sources.readers import is_json_named_as_text
from launcher.data.token_files.rows import TokenFileRequest
from launcher.data.tokenizers.base import Tokenizer
from launcher.errors import InputError
from launcher.storage import digest

# Evaluation rows are the same for every seed, so that runs can be compared.
EVALUATION_SEED = 0
FileFinder = Callable[[Sequence[DataSource]], list[SourceFiles]]


class WantedSource(NamedTuple):
    source: DataSource
    request: RowRequest | TokenFileRequest


@dataclass(frozen=True)
class WantedRows:
    training: list[WantedSource]
    evaluation: list[WantedSource]
    notes: list[str]
    """Unknown keys of the dataset config, and files that are left out."""

    @property
    def requests(self) -> list[RowRequest]:
        return of_the_cache(self.training + self.evaluation)

    def is_built(self) -> bool:
        return all(request.is_built() for request in self.requests)

    def unpacked(self) -> "WantedRows":
        return self.changed(lambda request: replace(request, layout=replace(request.layout, packing=False)))

    def changed(self, change: Callable[[RowRequest], RowRequest]) -> "WantedRows":
        def each(wanted: list[WantedSource]) -> list[WantedSource]:
            return [WantedSource(source, change(one) if isinstance(one, RowRequest) else one) for source, one in wanted]

        return WantedRows(each(self.training), each(self.evaluation), self.notes)


def of_the_cache(wanted: list[WantedSource]) -> list[RowRequest]:
    """Token files ask nothing of it."""
    return [request for _, request in wanted if isinstance(request, RowRequest)]


def wanted_rows(
    config: DataConfig, tokenizer: Tokenizer, on_progress: OnProgress, may_be_slow: bool = True
) -> WantedRows:
    """By today's rules. Finding out which old shards still hold may mean reading their files, if it `may_be_slow`."""
    wanted = under_first_keys(config, tokenizer, _checked_files)
    unchanged = unchanged_keys(wanted.requests, tokenizer, on_progress, may_be_slow)

    def under_todays_keys(request: RowRequest) -> RowRequest:
        keys = request.token_keys.items()
        return replace(
            request, token_keys={path: key if key in unchanged else token_key(key, tokenizer) for path, key in keys}
        )

    wanted = wanted.changed(under_todays_keys)
    first_files = dict.fromkeys(path for request in wanted.requests for path in list(request.token_keys)[:1])
    notes = [
        f"{path} looks like JSON Lines, but is read as plain text. To train on its fields, name it .jsonl."
        for path in filter(is_json_named_as_text, first_files)
    ]
    return replace(wanted, notes=[*wanted.notes, *notes])


def under_first_keys(config: DataConfig, tokenizer: Tokenizer, files_of: FileFinder) -> WantedRows:
    """With the keys that version 1 of the data rules gave the shards."""
    sources, notes = training_sources(config.data)
    eval_data = config.evaluation.eval_data
    pairs = PairRules(config.target_length, closing_tokens(tokenizer)) if config.target_length else None
    training, evaluation = [], []
    for source, files in zip(sources, files_of(sources), strict=True):
        notes += left_out_notes(source.name, files)
        share = 0 if files.evaluation or eval_data else config.evaluation.eval_share
        training.append(_wanted(source, files, _training_layout(config, source, share, pairs), config, tokenizer))
        if not eval_data and (files.evaluation or share):
            layout = _evaluation_layout(config, source, share, pairs)
            evaluation.append(_wanted(source, files, layout, config, tokenizer, is_evaluation=True))
    if eval_data:
        eval_sources, _ = named_sources(eval_data, "eval_data", config.data)
        for source, files in zip(eval_sources, files_of(eval_sources), strict=True):
            layout = _evaluation_layout(config, source, 0, pairs)
            evaluation.append(_wanted(source, files, layout, config, tokenizer, is_evaluation=True))
    if config.needs_evaluation and not evaluation:
        hint = "Name some with --eval_data, or hold some out with --eval_share 0.01."
        raise InputError("keep_best chooses by eval_loss, but there is no evaluation data.", hint)
    return WantedRows(training, evaluation, [*notes, *_overlaps(of_the_cache(training), of_the_cache(evaluation))])


def _overlaps(training: list[RowRequest], evaluation: list[RowRequest]) -> Iterator[str]:
    """A note on the files that two sources read alike, as a folder and a file in it do."""
    first_reader: dict[str, int] = {}
    whole_files = [request for request in evaluation if not request.layout.is_held_out]
    for number, request in enumerate(training + whole_files):
        shared: dict[int, list[str]] = {}
        for path, key in request.token_keys.items():
            if (first := first_reader.setdefault(key, number)) < min(number, len(training)):
                shared.setdefault(first, []).append(path)
        what = "Read twice" if number < len(training) else "Evaluated on, but also trained on"
        for first, paths in shared.items():
            other = training[first].recipe.source.name
            yield f"{request.recipe.source.name}: {what}, as part of {other}: {some_of(paths)}."


def _checked_files(sources: Sequence[DataSource]) -> list[SourceFiles]:
    for source in sources:
        check_source(source)
    return [find_files(source) for source in sources]


def _training_layout(
    config: DataConfig, source: DataSource, held_out_share: float, pairs: PairRules | None
) -> RowLayout:
    cutting = CuttingRules(
        config.max_length, config.seed, source.options.oversize_rule, source.options.do_compact, pairs
    )
    return RowLayout(cutting, config.data.packing, held_out_share, num_samples=source.num_samples)


def _evaluation_layout(
    config: DataConfig, source: DataSource, held_out_share: float, pairs: PairRules | None
) -> RowLayout:
    """Of that share of the records; or, if it is 0, of all of them."""
    cutting = CuttingRules(
        config.max_length, EVALUATION_SEED, source.options.oversize_rule, source.options.do_compact, pairs
    )
    return RowLayout(cutting, config.data.packing, held_out_share, is_held_out=held_out_share > 0)


def _wanted(
    source: DataSource,
    files: SourceFiles,
    layout: RowLayout,
    config: DataConfig,
    tokenizer: Tokenizer,
    is_evaluation: bool = False,
) -> WantedSource:
    paths = (is_evaluation and files.evaluation) or files.train
    if not files.hold_tokens:
        return WantedSource(source, _request(source, paths, layout, config, tokenizer))
    request = TokenFileRequest(
        name=source.name,
        path=source.path,
        token_dtype=source.options.token_dtype,
        is_validation_split=paths is files.evaluation,
        held_out_share=layout.held_out_share,
        is_held_out=layout.is_held_out,
    )
    return WantedSource(source, request)


def _request(
    source: DataSource, files: list[str], layout: RowLayout, config: DataConfig, tokenizer: Tokenizer
) -> RowRequest:
    script = source.options.transforms
    recipe = TokenRecipe(
        source,
        loss_on_all=config.data.stage == "pt",
        seed=config.seed,
        transform_hash=hashlib.sha256(Path(script).read_bytes()).hexdigest() if script else "",
        max_bad_records=config.data.max_bad_records,
        # num_samples chooses among all examples, also those that no row holds.
        reach=None if layout.num_samples or config.target_length else layout.cutting.reach,
        pair_marks=digest(pair_documents([PromptAndAnswer("a", "a")], tokenizer)) if config.target_length else "",
    )
    token_keys = {path: first_rules_key(path, recipe, tokenizer.fingerprint) for path in files}
    return RowRequest(recipe, token_keys, layout, config.cache_dir)
