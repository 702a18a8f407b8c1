"""FM9G's `transforms` scripts."""

import contextlib
import functools
import json
import os
import random
import runpy
import sys
import traceback
from collections.abc import Callable
from typing import Any

from launcher.config.dataset import DataSource
from launcher.data.sources.examples import Dropped
from launcher.data.sources.parts import Broken
from launcher.errors import InputError, shorten


@functools.cache
def _load(path: str, _version: str) -> Callable[..., Any]:
    # The old trainer ran in the working directory, so scripts may import from there.
    sys.path.extend(folder for folder in (os.path.dirname(path), os.getcwd()) if folder not in sys.path)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            function = runpy.run_path(path, run_name="transform").get("transform")
    except (Exception, SystemExit) as error:
        raise InputError(f"The transform does not load: {_describe(error, path)}", "Mend the script.") from None
    if not callable(function):
        raise InputError(f"{path} defines no transform.", "It needs `def transform(data, num_sample, r)`.")
    return function  # type: ignore[no-any-return]


def apply_transform(record: Any, source: DataSource, seed: int, version: str) -> Any:
    """`r` is seeded by the record's content, so neither its place nor the number of workers matters."""
    function = _load(source.options.transforms, version)
    r = random.Random(f"{seed} {json.dumps(record, sort_keys=True, default=str)}")
    shots = r.choices(range(len(source.options.incontext_weight)), source.options.incontext_weight)[0]
    try:
        with contextlib.redirect_stdout(sys.stderr):  # stdout is for results.
            result = function(record, shots, r)
    except (Exception, SystemExit) as error:
        return Broken(f"the transform failed: {_describe(error, source.options.transforms)}")
    if result is None:
        return Dropped("skipped by the transform")
    return result if isinstance(result, dict) else Broken(f"the transform returned {shorten(result, 40)}, not a dict")


def _describe(error: BaseException, path: str) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    return f"{type(error).__name__}: {error} ({path}{f':{lines[-1]}' if lines else ''})"
