"""Writing an export's folder: a block's weights at a time, by all ranks, and under its name only once it is whole."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import constants as hub_constants
from huggingface_hub.serialization import split_state_dict_into_shards_factory
from torch import Tensor

from launcher import progress
from launcher.errors import LaunchError
from launcher.pretrain.checkpoint.hf_files import HfFiles, write_hf_files
from launcher.pretrain.checkpoint.layout import SavedLayout
from launcher.pretrain.checkpoint.safetensors_file import SafetensorsFile
from launcher.pretrain.checkpoint.shard_files import explaining_write_errors
from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.model.tensor_files import LazyWeights
from launcher.retry import retrying
from launcher.runs.checkpoints import commit, unfinished_folder
from launcher.runs.integrity import size_and_checksum
from launcher.runs.lease import check_inherited_claim
from launcher.runs.manifest import ExportMark
from launcher.storage import JsonObject

MAX_FILE_PARAMETERS = 2**30
"""Of one safetensors file. A block is never split, however large."""
Part = list[str]
"""The names of weights that are converted together."""


def _read_weights(weights: LazyWeights, names: list[str], layout: SavedLayout) -> dict[str, Tensor]:
    """On the CPU, in the types that the export has for them."""
    return {name: weights[name].read().to("cpu", layout.weights[name].dtype) for name in names}


@dataclass
class NewExport:
    """Every rank of `context` has one, and makes the same calls."""

    folder: Path
    target: Path
    context: DistributedContext
    checksums: dict[Path, tuple[int, int]] = field(default_factory=dict)
    """Of the files that their writers have read back."""

    def write_weights(self, layout: SavedLayout, weights: LazyWeights, within: str = "") -> None:
        """Each file has a rank that writes it. All ranks read every weight, since that may take a collective."""
        parts_by_file = {self.folder / within / name: parts for name, parts in _split_into_files(layout).items()}
        files = {path: SafetensorsFile(path, _as_saved(layout, parts)) for path, parts in parts_by_file.items()}
        ranks, paths = self.context.world_size, list(files)
        own_paths: list[Path] = []
        failures: list[LaunchError] = []
        for start in range(0, len(paths), ranks):
            together = paths[start : start + ranks]
            # Far apart, the writers are on different nodes.
            own = {number * ranks // len(together): path for number, path in enumerate(together)}.get(self.context.rank)
            own_paths += [own] if own else []
            for tensors in self._own_parts({path: parts_by_file[path] for path in together}, own, layout, weights):
                assert own
                try:
                    with explaining_write_errors(self.target):
                        if not failures:
                            files[own].write(tensors)
                except LaunchError as error:  # The others still need this rank in their collectives.
                    failures.append(error)
                tensors.clear()  # Before the next are read.

        def read_back() -> dict[Path, tuple[int, int]]:
            if failures:
                raise failures[0]
            with explaining_write_errors(self.target):
                return {path: size_and_checksum(path) for path in own_paths}

        def finish(by_rank: list[dict[Path, tuple[int, int]]]) -> None:
            self.checksums |= {path: one[path] for one in by_rank for path in one}
            if len(files) > 1:
                name = str(Path(within, hub_constants.SAFETENSORS_INDEX_FILE))
                self.write_files({name: json_bytes(_index_of(list(files.values())))})

        self.context.run_on_all(read_back, finish)

    def write_files(self, files: HfFiles) -> None:
        with explaining_write_errors(self.target):
            retrying(lambda: write_hf_files(files, self.folder), f"save {self.target}")

    def commit(self, mark: ExportMark) -> None:
        folder, target = self.folder, self.target
        with explaining_write_errors(target):
            paths = retrying(lambda: [path for path in folder.rglob("*") if path.is_file()], f"save {target}")
            # On NFS, this node's listing may not show yet what another has written.
            checksums = self.checksums | {path: size_and_checksum(path) for path in paths if path not in self.checksums}
            check_inherited_claim()
            files = {str(path.relative_to(folder)): checksum for path, checksum in checksums.items()}
            commit(folder, target, mark.model_copy(update={"files": files}))

    @staticmethod
    def _own_parts(
        parts_by_file: dict[Path, list[Part]], own: Path | None, layout: SavedLayout, weights: LazyWeights
    ) -> Iterator[dict[str, Tensor]]:
        """The next part of every file is gathered before any is written, so that the writers work at one time."""
        for number in range(max(map(len, parts_by_file.values()))):
            kept = {}
            for path, parts in parts_by_file.items():
                names = parts[number] if number < len(parts) else []
                if path == own:
                    kept = _read_weights(weights, names, layout)
                else:
                    for name in names:
                        weights[name].read()
                progress.report(phase=progress.current_phase())
            if kept:
                kept = layout.convert(kept)
                yield kept


@contextlib.contextmanager
def new_export(target: Path, hf_files: HfFiles, mark: ExportMark, context: DistributedContext) -> Iterator[NewExport]:
    """A folder for the weights, which takes the name of `target` once they are written. Rank 0's `hf_files` count."""
    export = NewExport(context.run_on_main(lambda: unfinished_folder(target)), target, context)
    try:
        context.run_on_main(lambda: export.write_files(hf_files))
        with explaining_write_errors(target):
            yield export
        context.run_on_main(lambda: export.commit(mark))
    finally:
        if context.is_main:
            shutil.rmtree(export.folder, ignore_errors=True)


def _split_into_files(layout: SavedLayout) -> dict[str, list[Part]]:
    """Decided from the shapes alone."""
    parts = {names[0]: names for names in layout.parts()}
    split = split_state_dict_into_shards_factory(
        parts,
        get_storage_size=lambda names: sum(layout.weights[name].numel() for name in names),
        filename_pattern=hub_constants.SAFETENSORS_WEIGHTS_FILE_PATTERN,
        max_shard_size=MAX_FILE_PARAMETERS,
    )
    return {file: [parts[key] for key in keys] for file, keys in split.filename_to_tensors.items()}


def _as_saved(layout: SavedLayout, parts: list[Part]) -> dict[str, Tensor]:
    """On the meta device."""
    converted = (layout.convert({name: layout.weights[name] for name in part}) for part in parts)
    return {name: tensor for tensors in converted for name, tensor in tensors.items()}


def _index_of(files: list[SafetensorsFile]) -> JsonObject:
    total_size = sum(tensor.nbytes for file in files for tensor in file.tensors.values())
    weight_map = {name: file.path.name for file in files for name in file.tensors}
    return {"metadata": {"total_size": total_size}, "weight_map": weight_map}


def json_bytes(content: JsonObject) -> bytes:
    return json.dumps(content, indent=2).encode()
