"""How many positions a model has, from its config alone, and what that means for max_length."""

from dataclasses import dataclass, replace

from launcher.config.job import TrainJob
from launcher.config.model import ModelSpec
from launcher.config.settings import SPECS
from launcher.errors import InputError

DEFAULT_MAX_LENGTH: int = SPECS["max_length"].field.default
OPEN_DEFAULT_VARIABLE = "FMLAUNCH_FIT_MAX_LENGTH"
"""Set for the ranks if max_length is at its default, and only they can tell how many positions the model has."""

LIMIT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions", "context_length")
# The model_types whose weights hold a row for each position. `make test-models` checks both lists.
TABLE_FROM_ZERO = """
    bart bert bert-generation big_bird bigbird_pegasus biogpt blenderbot blenderbot-small electra ernie git gpt-sw3
    gpt2 gpt_bigcode gpt_neo marian mbart megatron-bert mvp openai-gpt opt pegasus plbart rembert roc_bert
    roformer trocr whisper xlm
"""
# These count from the padding token's id, and so have fewer positions than their config says.
TABLE_AFTER_PADDING = "camembert data2vec-text roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl xmod"
USUAL_PADDING_ID = 1


@dataclass(frozen=True)
class Positions:
    count: int
    key: str
    """Under which the config has them."""
    is_table: bool
    """Whether the weights hold a row for each. Other models compute any position, but were not trained on it."""

    def refusal(self, max_length: int) -> InputError:
        return InputError(
            f"max_length {max_length} is more than the model's {self.count} positions.",
            f"Pass --max_length {self.count}.",
        )

    def warning(self, max_length: int) -> str:
        return (
            f"max_length {max_length} is more than the {self.count} positions that the model was made for "
            f"({self.key}), so it has to learn the others. If that is not meant, pass --max_length {self.count}."
        )


def has_position_table(model_type: object) -> bool:
    return model_type in (*TABLE_FROM_ZERO.split(), *TABLE_AFTER_PADDING.split())


def positions_of(spec: ModelSpec) -> Positions | None:
    """None if the config names no limit."""
    config = spec.text_config
    limits = {key: config[key] for key in LIMIT_KEYS if isinstance(config.get(key), int) and config[key] > 0}
    if not limits:
        return None
    key, count = next(iter(limits.items()))
    model_type = config.get("model_type")
    if model_type in TABLE_AFTER_PADDING.split():
        count -= (config.get("pad_token_id", USUAL_PADDING_ID) or 0) + 1
    return Positions(count, key, has_position_table(model_type))


def default_max_length(positions: Positions | None) -> int:
    return min(DEFAULT_MAX_LENGTH, positions.count) if positions else DEFAULT_MAX_LENGTH


def with_max_length(job: TrainJob, max_length: int) -> TrainJob:
    return replace(job, batch=job.batch.model_copy(update={"max_length": max_length}))
