import ctypes
import shutil
import subprocess
from pathlib import Path

import pynvml
import pytest


def build(folder):
    if not shutil.which("cc"):
        pytest.skip("the NVML stand-in needs a C compiler")
    library = folder / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".c")], check=True)
    return library


def load(library, monkeypatch):
    """Returns a function that sets the mask and the stand-in's FAKE_* variables."""
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(library)))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    def describe(mask=None, **machine):
        if mask is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
        for name, value in machine.items():
            monkeypatch.setenv(f"FAKE_{name.upper()}", str(value))

    return describe
