"""The GPUs that CUDA will see, found through NVML."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from launcher.errors import FailureKind, LaunchError
from launcher.units import GIB

T = TypeVar("T")
USE_CPU = "To train on the CPU anyway, pass --device cpu."


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str | None = None
    name: str | None = None
    memory_gib: float | None = None
    free_gib: float | None = None
    pids: tuple[int, ...] = ()
    slices: tuple["Gpu", ...] | None = None
    """Its MIG devices, if MIG is on."""
    alias: str | None = None
    """A MIG device's older name, MIG-GPU-<uuid>/<gpu instance>/<compute instance>."""
    fault: str | None = None
    capability: tuple[int, int] | None = None
    """Its compute capability."""


@dataclass(frozen=True)
class Detection:
    gpus: list[Gpu] = field(default_factory=list)
    absent_because: str = ""
    """Why the CPU is the honest choice. Empty when there are GPUs."""
    warnings: list[str] = field(default_factory=list)
    mixed: bool = False
    """Whether the machine has GPUs of several kinds, which CUDA and NVML number differently."""


def detect_gpus(environ: Mapping[str, str]) -> Detection:
    mask = environ.get("CUDA_VISIBLE_DEVICES")
    # Slurm writes NoDevFiles for a job that has no GPU.
    if mask is not None and re.match(r"\s*($|-\d|nodevfiles|none|void)", mask.lower()):
        return Detection(absent_because=f"CUDA_VISIBLE_DEVICES is {mask or 'empty'}")
    machine = _read_machine()
    if machine is None:
        return Detection(absent_because="no NVIDIA driver was found")
    gpus, warnings = apply_mask(machine, mask)
    for gpu in gpus:
        if gpu.fault:
            raise LaunchError(
                f"GPU {gpu.index} cannot be used: {gpu.fault}.",
                "Have it reset, or leave it out of CUDA_VISIBLE_DEVICES.",
                FailureKind.GPU_FAULT,
            )
    if not gpus:
        cause = " ".join(warnings) or "The NVIDIA driver is there, but shows no GPU."
        raise LaunchError(f"No GPU is visible. {cause}", f"Check nvidia-smi and CUDA_VISIBLE_DEVICES. {USE_CPU}")
    return Detection(gpus, "", warnings, len({gpu.name for gpu in machine if gpu.name}) > 1)


def mask_of_idlest(count: int) -> str | None:
    """A CUDA_VISIBLE_DEVICES for so many of the machine's GPUs, the least used first. None unless it has more."""
    gpus = [gpu for gpu in _read_machine() or () if gpu.uuid and gpu.slices is None]
    chosen = sorted(gpus, key=lambda gpu: (len(gpu.pids), -round(gpu.free_gib or 0)))[:count]
    return ",".join(str(gpu.uuid) for gpu in gpus if gpu in chosen) if len(gpus) > count else None


def apply_mask(machine: list[Gpu], mask: str | None) -> tuple[list[Gpu], list[str]]:
    """CUDA's rules: the mask's order, up to the first entry that names nothing; none if one is repeated."""
    chosen, warnings = list(machine) if mask is None else [], []
    entries = [entry.strip() for entry in mask.rstrip(", ").split(",")] if mask else []
    for entry in entries:
        by_name = entries[0].startswith(("GPU-", "MIG-"))
        gpu = _by_uuid(machine, entry) if by_name else _by_index(machine, entry)
        if gpu is None:
            lost = "".join(f" GPU {gpu.index}: {gpu.fault}." for gpu in machine if gpu.fault)
            if by_name and lost:
                raise LaunchError(f"{entry} of CUDA_VISIBLE_DEVICES was not found.{lost}", "Have the GPU reset.")
            warnings.append(f"CUDA_VISIBLE_DEVICES ends at {entry!r}, which names none of the {len(machine)} GPUs.")
            break
        if gpu in chosen:
            return [], [f"CUDA_VISIBLE_DEVICES repeats {entry}, so CUDA hides all GPUs."]
        chosen.append(gpu)
    slices = [part for gpu in chosen for part in ([gpu] if gpu.alias is not None else gpu.slices or ())]
    if slices:
        if len(slices) > 1 or len(chosen) > 1:
            warnings.append(f"NCCL cannot join MIG devices, so only {slices[0].uuid} is used.")
        return slices[:1], warnings
    warnings += [f"GPU {gpu.index} has MIG on, but no instance." for gpu in chosen if gpu.slices == ()]
    return [gpu for gpu in chosen if gpu.slices is None], warnings


def _by_index(machine: list[Gpu], entry: str) -> Gpu | None:
    digits = re.match(r"\+?([0-9]{1,9})", entry)  # Like strtoul, CUDA ignores what follows the digits.
    return machine[int(digits[1])] if digits and int(digits[1]) < len(machine) else None


def _by_uuid(machine: list[Gpu], entry: str) -> Gpu | None:
    devices = [*machine, *(part for gpu in machine for part in gpu.slices or ())]
    matches = [gpu for gpu in devices if (gpu.uuid or "").lower().startswith(entry.lower()) or gpu.alias == entry]
    return matches[0] if len(matches) == 1 and len(entry) > 4 else None


def _read_machine() -> list[Gpu] | None:
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            return [gpu for index in range(pynvml.nvmlDeviceGetCount()) if (gpu := _read_gpu(pynvml, index))]
        finally:
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()
    except pynvml.NVMLError_LibraryNotFound:
        return None
    except pynvml.NVMLError as error:
        raise LaunchError(
            f"The NVIDIA driver is installed but does not work: {error} (NVML error {error.value}).",
            f"Check nvidia-smi; after a driver update the machine needs a reboot. {USE_CPU}",
            FailureKind.GPU_FAULT,
        ) from None


def memory_fault(index: int) -> str | None:
    """What NVIDIA says calls for a reset or a repair, in words that follow "GPU N". None also if NVML cannot tell."""
    import pynvml

    faults = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)

    def ask(query: Callable[[Any], T]) -> T | None:
        try:
            return query(pynvml.nvmlDeviceGetHandleByIndex(index))
        except pynvml.NVMLError as error:
            if error.value in faults:
                raise
            return None

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    try:
        # Ampere and later remap rows of their memory; earlier GPUs retire pages.
        _, _, is_pending, has_failed = ask(pynvml.nvmlDeviceGetRemappedRows) or (0, 0, 0, 0)
        if has_failed:
            return "has memory that could not be remapped"
        if is_pending or ask(pynvml.nvmlDeviceGetRetiredPagesPendingStatus):
            return "has faulty memory that stays in use until it is reset"
        return None
    except pynvml.NVMLError as error:
        return f"cannot be used: {error} (NVML error {error.value})"
    finally:
        pynvml.nvmlShutdown()


def _read_gpu(nvml: Any, index: int) -> Gpu | None:
    """None for one that this job may not open. NVML counts those, but CUDA does not."""

    def optional(query: Callable[..., T], *args: Any) -> T | None:
        try:
            return query(*args)
        except nvml.NVMLError as error:
            if error.value in (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED):
                raise
            return None
        except getattr(nvml, "NVMLLibraryMismatchError", ()):  # The driver is older than the query.
            return None

    def describe(handle: Any, **more: Any) -> Gpu:
        memory = optional(nvml.nvmlDeviceGetMemoryInfo, handle)
        return Gpu(
            index,
            optional(nvml.nvmlDeviceGetUUID, handle),
            optional(nvml.nvmlDeviceGetName, handle),
            round(memory.total / GIB, 2) if memory else None,
            round(memory.free / GIB, 2) if memory else None,
            tuple(process.pid for process in optional(nvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()),
            capability=optional(nvml.nvmlDeviceGetCudaComputeCapability, handle),
            **more,
        )

    def slices(parent: Any) -> Iterator[Gpu]:
        uuid = optional(nvml.nvmlDeviceGetUUID, parent)
        for slot in range(optional(nvml.nvmlDeviceGetMaxMigDeviceCount, parent) or 0):
            if (handle := optional(nvml.nvmlDeviceGetMigDeviceHandleByIndex, parent, slot)) is not None:
                instance = optional(nvml.nvmlDeviceGetGpuInstanceId, handle)
                compute = optional(nvml.nvmlDeviceGetComputeInstanceId, handle)
                yield describe(handle, alias=f"MIG-{uuid}/{instance}/{compute}")

    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        mig_mode = optional(nvml.nvmlDeviceGetMigMode, handle)
        return describe(handle, slices=tuple(slices(handle)) if mig_mode and mig_mode[0] else None)
    except nvml.NVMLError as error:
        if error.value == nvml.NVML_ERROR_NO_PERMISSION:
            return None
        return Gpu(index, fault=f"{error} (NVML error {error.value})")
