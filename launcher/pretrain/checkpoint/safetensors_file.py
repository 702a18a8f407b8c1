"""A safetensors file that is written a few tensors at a time. The library's own writer needs them all in memory."""

import json
import os
from pathlib import Path

import torch
from torch import Tensor

from launcher.pretrain.model.tensor_files import bytes_of
from launcher.retry import retrying

# In the library's order, the widest first, which keeps every tensor aligned.
DTYPE_NAMES = {
    torch.int64: "I64",
    torch.float64: "F64",
    torch.float32: "F32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
ALIGNMENT = 8


class SafetensorsFile:
    def __init__(self, path: Path, tensors: dict[str, Tensor]) -> None:
        """Only the shapes and types of `tensors` are looked at. Each is then to be given to `write`, once."""
        self.path = path
        self.tensors = tensors
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        starts, end = {}, 0
        for name in sorted(tensors, key=lambda name: (list(DTYPE_NAMES).index(tensors[name].dtype), name)):
            tensor = tensors[name]
            starts[name], end = end, end + tensor.nbytes
            entries[name] = {
                "dtype": DTYPE_NAMES[tensor.dtype],
                "shape": tensor.shape,
                "data_offsets": [starts[name], end],
            }
        text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
        text += b" " * (-len(text) % ALIGNMENT)
        self._header: bytes | None = len(text).to_bytes(8, "little") + text
        self._offsets = {name: len(self._header) + start for name, start in starts.items()}

    def write(self, tensors: dict[str, Tensor]) -> None:
        """They are on the disk when it returns. Raises StorageError if they cannot be."""

        def once() -> None:
            with self.path.open("wb" if self._header else "r+b") as file:
                file.write(self._header or b"")
                for name, tensor in tensors.items():
                    assert (tensor.shape, tensor.dtype) == (self.tensors[name].shape, self.tensors[name].dtype)
                    file.seek(self._offsets[name])
                    file.write(bytes_of(tensor))
                file.flush()
                os.fsync(file.fileno())

        retrying(once, f"write {self.path.name}")
        self._header = None
