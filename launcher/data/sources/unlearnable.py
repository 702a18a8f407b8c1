"""Fields that say how a record is to be learned, and that we cannot honour. Each is refused by name."""

import re

from launcher.data.sources.columns import Columns, UnusableRecordError, as_flag

MEDIA_COLUMNS: tuple[str, ...] = ("images", "image", "image_url", "videos", "video", "audios", "audio")
MEDIA_COLUMNS += ("image_path", "image_paths", "video_path", "audio_path")
MEDIA_PLACEHOLDER = re.compile(r"<\|?(image|img|video|audio)\w*\|?>")
# A pair of each marks preference data: TRL's and LLaMA-Factory's, OpenAI's, Stack Exchange's, and stepwise labels.
RANKED_COLUMNS = [
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("messages", "rejected_response"),
    ("response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
    ("response_j", "response_k"),
    ("completions", "labels"),
]
ANSWER_COLUMNS = ("completion", "messages", "conversations", "output", "response")


def refuse_media(record: Columns) -> None:
    for column in filter(record.is_filled, MEDIA_COLUMNS):
        raise UnusableRecordError(f"it has {column}, and only text is trained; remove such records, or that column")


def refuse_media_in(text: str, record: Columns) -> None:
    """Beside plain text, a picture is metadata, unless the text has a place for it."""
    if any(map(record.is_filled, MEDIA_COLUMNS)) and MEDIA_PLACEHOLDER.search(text):
        refuse_media(record)


def refuse_preferences(record: Columns) -> None:
    """By the record's whole shape: a `label` beside a text, or a column `chosen` alone, is only metadata."""
    for better, worse in RANKED_COLUMNS:
        if record.is_filled(worse) and record.is_filled(better):
            raise UnusableRecordError(
                f"{better} and {worse} make it preference data, which fmlaunch does not train on; "
                "to learn one column as it is, name it with --tgt_txt, and its prompt with --src_txt"
            )
    for column in filter(record.is_filled, ("label", "kto_tag")):
        rating = record.get(column)
        # KTO's label is true or false. Only beside TRL's own column are 0 and 1 more than a class's number.
        is_boolean = str(rating).lower() in ("true", "false") or column == "kto_tag"
        rated = ANSWER_COLUMNS if is_boolean else ("completion",)
        if as_flag(rating) is not None and any(map(record.is_filled, rated)):
            raise UnusableRecordError(
                f"{column} rates its answer as good or bad, so it is preference data (KTO), which fmlaunch does not "
                f"train on; keep only the good records, and remove {column}"
            )
