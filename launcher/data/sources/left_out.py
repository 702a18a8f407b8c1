"""Why a file of a source is not trained on, and what its name alone says about that."""

import re
from collections.abc import Mapping, Sequence

from launcher.strenum import StrEnum

NAMES_SHOWN = 10


class Reason(StrEnum):
    BOOKKEEPING = "a tool's own bookkeeping"
    """It can hold no records, so the notes pass over it."""
    OTHER_KIND = "no data format has such an ending"
    MAY_BE_TOKENS = "no records; to train on token files, name them"
    HIDDEN = "hidden"
    DESCRIPTION = "a description of the data"
    BACKUP = "a backup"
    UNFINISHED = "unfinished, so some of the data may be missing"
    COPY = "named like a file that is read, and with the same start"
    SAME_FILE = "another name for what is read"
    LOOP = "a link to a folder that holds it"
    NOT_A_FILE = "a broken link, a pipe or a device"
    OTHER_SPLIT = "a split that is neither trained nor evaluated on"
    DERIVED = "a result that the datasets library cached"
    NOT_SAVED = "not part of the dataset that was last saved there"
    NOT_ON_CARD = "not among the files that README.md lists for the dataset"
    NOT_INDEXED = "an indexed folder stands for its data.jsonl alone"
    OTHER_REVISION = "a revision other than main"
    OUR_OUTPUT = "written by fmlaunch"


# Patterns of whole names, in any letter case. The first reason that matches holds.
NAMES = {
    Reason.BOOKKEEPING: r"""
        \._.* | \.ds_store | __macosx | icon\r | thumbs\.db | desktop\.ini | .*:zone\.identifier | ~\$.* | \.~lock\..*
        | \.git | \.gitattributes | \.gitignore | \.gitkeep | __pycache__ | lost\+found
        | _success | .*\.crc | _metadata | _common_metadata | _(started|committed)_\w+ | _delta_log | _spark_metadata
        | dataset_infos?\.json | dataset_dict\.json | \.no_exist | \.locks | .*\.lock
    """,
    Reason.UNFINISHED: r".*\.(part|partial|crdownload|download|incomplete|aria2|tmp|_copying_) | _temporary",
    Reason.BACKUP: r".*~ | .*\.(bak|backup|old|orig) | \$recycle\.bin | \.ipynb_checkpoints",
    Reason.HIDDEN: r"\..* | __.*",
    Reason.DERIVED: r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow",
    Reason.DESCRIPTION: r"(licen[cs]e|checksums?|(md5|sha\d+)sums?)\.txt | (meta|state)\.json",
}
REASON_IN_NAME = re.compile(
    "|".join(f"(?P<{reason.name}>{pattern})" for reason, pattern in NAMES.items()), re.VERBOSE | re.I | re.S
)


def reason_in_name(name: str) -> Reason | None:
    """Why a file or folder of this name is no data, whatever lies beside it."""
    match = REASON_IN_NAME.fullmatch(name)
    return Reason[match.lastgroup] if match and match.lastgroup else None


def describe_left_out(left_out: Mapping[str, Reason]) -> list[str]:
    """A sentence for each reason, with its files."""
    by_reason: dict[Reason, list[str]] = {}
    for path, reason in left_out.items():
        if reason is not Reason.BOOKKEEPING:
            by_reason.setdefault(reason, []).append(path)
    return [f"Left out ({reason}): {some_of(paths)}." for reason, paths in by_reason.items()]


def some_of(names: Sequence[str]) -> str:
    """A list of bounded length. A name's control characters do not reach the terminal."""
    shown = ", ".join(name if name.isprintable() else repr(name) for name in names[:NAMES_SHOWN])
    return f"{shown} and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else shown
