"""FM9G's `transforms` scripts, which rewrite each record before it is tokenised."""

import contextlib
import functools
import json
import os
import random
import runpy
import sys
import traceback
from collections.abc import Callable

from launcher.config.dataset import DataSource
from launcher.data.sources.records import BrokenRecord, DropReason, RawRecord
from launcher.errors import InputError, shorten
from launcher.storage import JsonObject

Transform = Callable[[RawRecord, int, random.Random], object]
"""`transform(data, num_sample, r)`."""


def apply_transform(
    record: RawRecord, source: DataSource, seed: int, script_hash: str
) -> JsonObject | BrokenRecord | DropReason:
    """What the source's script makes of a record.

    Its generator is seeded by the record's content, so neither the record's place nor the number of workers matters.
    """
    transform = _load(source.options.transforms, script_hash)
    generator = random.Random(f"{seed} {json.dumps(record, sort_keys=True, default=str)}")
    weights = source.options.incontext_weight
    num_sample = generator.choices(range(len(weights)), weights)[0]
    try:
        with contextlib.redirect_stdout(sys.stderr):  # stdout is for results.
            result = transform(record, num_sample, generator)
    except (Exception, SystemExit) as error:
        return BrokenRecord(f"the transform failed: {_describe(error, source.options.transforms)}")
    if result is None:
        return DropReason.BY_TRANSFORM
    if not isinstance(result, dict):
        return BrokenRecord(f"the transform returned {shorten(result, 40)}, not a dict")
    return result


@functools.cache
def _load(path: str, script_hash: str) -> Transform:
    """`script_hash` is an argument so that an edited script is loaded again."""
    # The old trainer ran in the working directory, so scripts may import from there.
    sys.path.extend(folder for folder in (os.path.dirname(path), os.getcwd()) if folder not in sys.path)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            transform: Transform | None = runpy.run_path(path, run_name="transform").get("transform")
    except (Exception, SystemExit) as error:
        raise InputError(f"The transform does not load: {_describe(error, path)}", "Mend the script.") from None
    if not callable(transform):
        raise InputError(f"{path} defines no transform.", "It needs `def transform(data, num_sample, r)`.")
    return transform


def _describe(error: BaseException, path: str) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    where = f"{path}:{lines[-1]}" if lines else path
    return f"{type(error).__name__}: {error} ({where})"
