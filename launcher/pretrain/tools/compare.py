"""Scoring any models on the same records, and saying where their scores cannot be compared.

One model leads: the first run, whose data and max_length all are given. The others read those records with their own
tokenizers and templates where they can, and are otherwise given the leader's very tokens.
"""

import gc
import tempfile
from dataclasses import dataclass, replace

from launcher.config.job import JobPaths, TrainJob
from launcher.config.positions import default_max_length, with_max_length
from launcher.config.trainer_args import parse_trainer_args
from launcher.data.chat.template import trained_templates
from launcher.errors import InputError
from launcher.pretrain.tools.evaluate import held_out_of, score_loss, with_text_scores
from launcher.pretrain.tools.examples import Example, first_examples, matching_examples
from launcher.pretrain.tools.found_model import FoundModel, find_model
from launcher.pretrain.tools.held_out import HeldOut
from launcher.pretrain.tools.saved_model import load_saved_model
from launcher.runs.tool_calls import CompareRequest, CompareResult, EvalResult

NO_ROW_LIMIT = "Pass --eval_rows none, and if that is too much, a smaller file as --eval_data."


@dataclass(frozen=True)
class _Scored:
    result: EvalResult
    is_packed: bool
    references: list[str]
    """Sorted, and without white space, in which tokenizers differ."""


def compare_models(request: CompareRequest) -> CompareResult:
    models = [find_model(model) for model in request.models]
    runs = [model for model in models if not model.request.source]
    leader = (runs or [model for model in models if model.knows_chats] or models)[0]
    for model in models:
        if model.spec.is_encoder_decoder != leader.spec.is_encoder_decoder:
            problem = (
                f"Of {leader.name} and {model.name}, only one is an encoder-decoder, so their lengths differ in kind."
            )
            raise InputError(problem, "Score each with a command of its own, on the same --eval_data.")
    with tempfile.TemporaryDirectory() as cache_dir:
        if runs:
            job = parse_trainer_args(leader.request.entry_args)
            leaders_data = held_out_of(leader, job)
        else:
            job = TrainJob.from_values(request.settings, JobPaths(cache_dir=cache_dir))
            if "max_length" not in request.settings:
                job = with_max_length(job, min(default_max_length(model.positions) for model in models))
            leaders_data = held_out_of(replace(leader, checkpoint=None), job)
        return _Comparison(request, job, leader, leaders_data, cache_dir).of(models)


class _Comparison:
    def __init__(
        self, request: CompareRequest, job: TrainJob, leader: FoundModel, leaders_data: HeldOut, cache_dir: str
    ) -> None:
        self.request = request
        self.job = job
        self.leader = leader
        self.leaders_data = leaders_data
        self.cache_dir = cache_dir
        self.warnings: list[str] = []

    def of(self, models: list[FoundModel]) -> CompareResult:
        # All that can be refused is, before any weights are read.
        for model in models:
            self._check_positions(model)
        data = [self.leaders_data if model is self.leader else self._data_for(model) for model in models]
        same_tokens = all(one.fingerprint == self.leaders_data.fingerprint for one in data)
        self._warn_of_lost_records(models, data, same_tokens)

        scored = []
        for model, held_out, examples in zip(models, data, self._examples(data, same_tokens), strict=True):
            scored.append(self._score(model, held_out, examples))
            gc.collect()  # One model's memory at a time.
        if self.leaders_data.is_limited and len({one.is_packed for one in scored}) > 1:
            problem = "Only some of these models can take packed rows, so eval_rows gave them different records."
            raise InputError(problem, NO_ROW_LIMIT)
        if any(one.references != scored[0].references for one in scored):
            self.warnings.append(
                "ROUGE-L and BLEU cannot be compared: the tokenizers or templates give different references."
            )
        results = [one.result for one in scored]
        if len(models) > 1:
            results = [one.model_copy(update={"model": model.name}) for one, model in zip(results, models, strict=True)]
        return CompareResult(models=results, same_tokens=same_tokens, warnings=self.warnings)

    def _check_positions(self, model: FoundModel) -> None:
        max_length, positions = self.job.batch.max_length, model.positions
        if positions and max_length > positions.count:
            problem = f"max_length {max_length} is more than the {positions.count} positions of {model.name}."
            hint = f"Pass --max_length {positions.count}."
            if positions.is_table:
                raise InputError(problem, hint)
            self.warnings.append(f"{problem} Longer records may count against it. {hint}")

    def _data_for(self, model: FoundModel) -> HeldOut:
        leader, shared = self.leader, self.leaders_data
        has_chats = bool(shared.chat_end_ids)
        is_same_tokenizer = model.tokenizer.fingerprint == leader.tokenizer.fingerprint
        if shared.has_token_files and not (is_same_tokenizer or self._reads_leaders_ids(model)):
            problem = f"{model.name} has another tokenizer than {leader.name}, whose evaluation data are token ids."
            raise InputError(problem, "Name a file of held-out text with --eval_data.")
        if shared.is_share and self._may_have_trained_on_share(model):
            self.warnings.append(f"{model.name} may have been trained on records that {leader.name} held out.")
        if (shared.is_share or (has_chats and not model.knows_chats)) and self._reads_leaders_ids(model):
            if has_chats and trained_templates(model.tokenizer) != trained_templates(leader.tokenizer):
                own = "not with its own" if model.knows_chats else "since it has none"
                self.warnings.append(f"{model.name} is scored with the chat template of {leader.name}, {own}.")
            return shared
        if shared.is_share:
            raise InputError(
                f"{model.name} has another tokenizer than {leader.name}, whose eval_share goes by tokens.",
                "Name a file of held-out records with --eval_data.",
            )

        config = replace(shared.config, vocabulary=model.spec.vocab_size, resumed=None, cache_dir=self.cache_dir)
        own_data = HeldOut(config, model.tokenizer)
        try:
            if own_data.fingerprint == shared.fingerprint:
                return own_data
        except InputError as error:
            raise InputError(f"For {model.name}: {error.message}", error.hint) from None
        if shared.is_limited or own_data.is_limited:
            problem = f"eval_rows would give {model.name} other records than {leader.name}, since their tokens differ."
            raise InputError(problem, NO_ROW_LIMIT)
        if has_chats and not model.knows_chats:
            self.warnings.append(f"{model.name} has no chat template, so its chats read Human: and Assistant:.")
        differing = "tokenizers or chat templates" if has_chats else "tokenizers"
        self.warnings.append(
            f"the loss and perplexity of {model.name} cannot be compared with those of {leader.name}: "
            f"their {differing} make different tokens of the records."
        )
        return own_data

    def _may_have_trained_on_share(self, model: FoundModel) -> bool:
        """Only a checkpoint tells. A larger share of the same tokens holds a smaller one."""
        if not model.checkpoint:
            return False
        its = TrainJob.from_values(model.checkpoint.manifest.settings)
        holds_less = its.evaluation.eval_data or its.evaluation.eval_share < self.job.evaluation.eval_share
        has_other_tokens = (its.data.stage, its.data.src_txt, its.data.tgt_txt) != (
            self.job.data.stage,
            self.job.data.src_txt,
            self.job.data.tgt_txt,
        )
        has_other_chats = trained_templates(model.tokenizer) != trained_templates(self.leader.tokenizer)
        return bool(holds_less or has_other_tokens or (self.leaders_data.chat_end_ids and has_other_chats))

    def _reads_leaders_ids(self, model: FoundModel) -> bool:
        """Whether every id up to the data's highest means the same to both."""
        count = 1 + max(rows.highest_id() for rows in self.leaders_data.rows.sources)
        if count > min(model.tokenizer.size, model.spec.vocab_size or count):
            return False
        ours, theirs = self.leader.tokenizer.exported, model.tokenizer.exported
        return all(ours.decode([id]) == theirs.decode([id]) for id in range(count))

    def _warn_of_lost_records(self, models: list[FoundModel], data: list[HeldOut], same_tokens: bool) -> None:
        for model, held_out in zip(models, data[:1] if same_tokens else data, strict=False):
            notes = [stream.rows.summary.notes for stream in held_out.rows.streams]
            lost = sum(count for fates in notes for fate, count in fates.items() if fate.is_for_length)
            if lost:
                whose = "" if same_tokens else f" for {model.name}"
                limit = f"max_length {self.job.batch.max_length}"
                if target_length := held_out.config.target_length:
                    self.warnings.append(f"{limit} and max_target_length {target_length} cut {lost} texts{whose}.")
                else:
                    self.warnings.append(f"{limit} cuts or drops {lost} of the records{whose}.")

    def _examples(self, data: list[HeldOut], same_tokens: bool) -> list[list[Example]]:
        samples = self.request.samples
        if same_tokens:
            return [first_examples(self.leaders_data.rows, samples)] * len(data)
        longest = self.job.batch.max_length + (self.leaders_data.config.target_length or 0)
        matching = matching_examples([one.rows for one in data], samples, longest)
        return matching or [first_examples(one.rows, samples) for one in data]

    def _score(self, model: FoundModel, held_out: HeldOut, examples: list[Example]) -> _Scored:
        saved = replace(load_saved_model(model), tokenizer=held_out.tokenizer)
        saved = saved.also_ending_at([held_out.tokenizer.eos, *held_out.chat_end_ids])
        result, scored_on = score_loss(saved, held_out, self.job)
        result = with_text_scores(result, saved, examples, self.request.max_new_tokens)
        references = sorted("".join(saved.text_of(example.answer).split()) for example in examples)
        return _Scored(result, scored_on.config.data.packing, references)
