"""A quick look at a launch's data before it is queued, with JSON in and out.

It is a process of its own since it loads numpy and the tokenizer, and runs the user's transforms. It writes nothing to
the run's cache. Rows that the cache has are judged as they are, small data is prepared whole in a scratch folder, and
of large data only the first records of each source are.
"""

import contextlib
import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from launcher.config.dataset import named_sources, training_sources
from launcher.config.job import JobPaths, TrainJob
from launcher.config.model import load_model_spec
from launcher.data.cache.requests import RowRequest, build_missing
from launcher.data.config import DataConfig
from launcher.data.first_rules import first_rows, is_cached
from launcher.data.mistakes import likely_mistakes, short_run_warnings
from launcher.data.prepare import check_position, may_have_been_unpacked, prepare_data
from launcher.data.report import changes_in_brief
from launcher.data.run_data import NothingToTrainError, open_rows
from launcher.data.sources.files import hub_dataset
from launcher.data.tokenizers.base import Tokenizer, load_tokenizer
from launcher.data.tokenizers.locate import choose_tokenizer
from launcher.data.wanted import WantedRows, wanted_rows
from launcher.errors import InputError
from launcher.runs.checkpoints import read_checkpoint
from launcher.runs.tool_calls import Preview, PreviewRequest

WHOLE_UP_TO_BYTES = 4 * 2**20
RECORDS_SAMPLED, FEWEST_PER_SOURCE = 500, 20


def preview(request: PreviewRequest) -> Preview:
    job = TrainJob.from_values(request.settings, JobPaths(cache_dir=request.cache_dir))
    sources, _ = training_sources(job.data)
    if job.evaluation.eval_data:
        sources += named_sources(job.evaluation.eval_data, "eval_data", job.data)[0]
    if any(map(hub_dataset, sources)):  # The download is the job's to make.
        return Preview()
    try:
        name = choose_tokenizer(job.model.tokenizer_path, request.vocabulary)
        tokenizer = load_tokenizer(name, job.model.trust_remote_code, job.model.chat_template)
    except InputError as error:  # The job's nodes may have a network that this machine lacks.
        return Preview(warnings=[f"The data was not looked at. {error.message}"])

    checkpoint = read_checkpoint(Path(request.resumed)) if request.resumed else None
    # Loading a hub model's tokenizer has fetched its config.
    is_encoder_decoder = load_model_spec(job.model.config_path).is_encoder_decoder
    resumed = checkpoint.manifest if checkpoint else None
    config = DataConfig.of(job, request.vocabulary, resumed, is_encoder_decoder, rows_per_step=request.rows_per_step)
    try:
        with tempfile.TemporaryDirectory(prefix="fmlaunch-preview-") as scratch:
            return Preview(warnings=_warnings(job, config, tokenizer, request.rows_per_step, scratch))
    except InputError as error:
        if any(source.options.transforms for source in sources):  # A script may need what only the nodes have.
            return Preview(warnings=[f"On this machine, the data cannot be prepared. {error.message}"])
        return Preview(refusal=error.message, hint=error.hint)


def _warnings(job: TrainJob, config: DataConfig, tokenizer: Tokenizer, rows_per_step: int, scratch: str) -> list[str]:
    if config.resumed and config.resumed.data_rules == 1 and not config.restart_data:
        first = first_rows(config, tokenizer)
        if first and is_cached(first):  # Telling whether they are outdated may take long, and the job says so.
            return []
    wanted = wanted_rows(config, tokenizer, lambda _: None, may_be_slow=False)
    paths = {path for request in wanted.requests for path in request.token_keys}
    is_built = wanted.is_built()
    if not is_built:
        if sum(map(os.path.getsize, paths)) > WHOLE_UP_TO_BYTES:
            return _warnings_of_sample(wanted, config, tokenizer, scratch)
        config = replace(config, cache_dir=scratch)
    data = prepare_data(config, tokenizer)
    if not data.keeps_position and may_have_been_unpacked(config) and (not is_built or wanted.unpacked().is_built()):
        data = prepare_data(config.unpacked(), tokenizer)
    check_position(data, config)
    too_short = short_run_warnings(data, job.batch, job.schedule, rows_per_step)
    return [*changes_in_brief(data), *likely_mistakes(data), *too_short]


def _warnings_of_sample(wanted: WantedRows, config: DataConfig, tokenizer: Tokenizer, scratch: str) -> list[str]:
    records = max(FEWEST_PER_SOURCE, RECORDS_SAMPLED // len(wanted.training))

    def sampled(request: RowRequest) -> RowRequest:
        layout = replace(request.layout, held_out_share=0, is_held_out=False)
        return replace(request, recipe=replace(request.recipe, sample=records), layout=layout, cache_dir=scratch)

    sample = wanted.changed(sampled)
    build_missing(sample.requests, tokenizer, lambda _: None)
    try:
        return list(likely_mistakes(open_rows(sample, config, tokenizer), is_sample=True))
    except NothingToTrainError as error:
        return [f"Going by its first {records} records, {error.message} {error.hint}"]


def main() -> None:
    with contextlib.redirect_stdout(sys.stderr):  # A tokenizer's own code may print.
        result = preview(PreviewRequest.model_validate(json.load(sys.stdin)))
    print(json.dumps(result.to_json()))
