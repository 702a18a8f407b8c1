"""The errors of torch, CUDA, NCCL, InfiniBand and the system, by their texts."""

from dataclasses import dataclass

from launcher.errors import FailureKind


@dataclass(frozen=True)
class KnownCause:
    kind: FailureKind
    pattern: str
    """Matches the line that is worth quoting."""
    cause: str
    hint: str


LOST_CONTACT = KnownCause(
    FailureKind.NETWORK,
    r"NCCL (error|WARN|communicator)|nccl\w+Error|Watchdog caught|Dist(Network|Store|Backend)Error|/gloo/"
    r"|Gloo connect|Rendezvous\w+Error|Connection (reset|closed) by (remote )?peer|gaierror",
    "it lost contact with other ranks (NCCL or the network).",
    "`fmlaunch doctor` with the same settings tests the links; NCCL_DEBUG=INFO says more.",
)
"""What the victims of another rank's fault say too."""

# The first that matches any line of a rank's last error names the cause. torch wraps what NCCL says, and NCCL what
# CUDA and the system say, so the innermost come first.
KNOWN_CAUSES = [
    KnownCause(
        FailureKind.GPU_SETUP,
        r"(ibv_reg_(dmabuf_)?mr|ibv_create_(cq|qp))\w* failed.*Cannot allocate memory",
        "InfiniBand could not lock enough memory.",
        "`ulimit -l` must be unlimited in the job. A pod needs --pod_capability IPC_LOCK.",
    ),
    KnownCause(
        FailureKind.GPU_SETUP,
        r"/dev/shm\S*.*No space left on device|failed to extend /dev/shm|Error while creating shared memory segment"
        r"|insufficient shared memory|out of shared memory|unable to (write to file|allocate shared memory).*</torch_",
        "/dev/shm is full, or too small.",
        "Give the container a larger /dev/shm, or remove what other jobs have left there.",
    ),
    KnownCause(
        FailureKind.GPU_SETUP,
        r"Duplicate GPU detected|invalid device ordinal",
        "the ranks do not each have a GPU of their own.",
        "Each must call torch.cuda.set_device(LOCAL_RANK); check n_gpus and CUDA_VISIBLE_DEVICES too.",
    ),
    KnownCause(
        FailureKind.GPU_SETUP,
        r"driver version is insufficient|NVIDIA driver on your system is too old|no kernel image is available"
        r"|unsupported display driver / cuda driver combination|PTX was compiled with an unsupported toolchain",
        "this build of torch does not suit the node's driver or GPU.",
        "Install a torch for the CUDA version that nvidia-smi shows, or have the driver updated.",
    ),
    KnownCause(
        FailureKind.GPU_SETUP,
        r"system not yet initialized|is/are busy or unavailable|devices are busy or unavailable",
        "the node's GPUs cannot be used.",
        "Another process may hold them in exclusive mode; or, with NVSwitch, nvidia-fabricmanager is not running.",
    ),
    KnownCause(
        FailureKind.GPU_SETUP,
        r"no socket interface found",
        "NCCL found no network interface to use.",
        "NCCL_SOCKET_IFNAME must name one that every node has.",
    ),
    KnownCause(
        FailureKind.HOST_MEMORY,
        r"Failed to CUDA host alloc",
        "the host ran out of memory that CUDA can pin.",
        "Ask for more with --mem.",
    ),
    KnownCause(
        FailureKind.GPU_MEMORY,
        r"CUDA out of memory|torch\.OutOfMemoryError|CUBLAS_STATUS_ALLOC_FAILED|CUDA error: out of memory"
        r"|Cuda failure (\d+ )?'out of memory'|Failed to CUDA [mc]alloc",
        "the GPU ran out of memory.",
        "`fmlaunch plan` with the same settings shows what would fit.",
    ),
    KnownCause(
        FailureKind.GPU_FAULT,
        r"uncorrectable ECC|(CUDA error: |Cuda failure (\d+ )?')(unspecified launch failure|unknown error)"
        r"|fallen off the bus|uncorrectable NVLink error|over nvlink or a hardware error|\bXid\b",
        "the GPU reported a hardware fault.",
        "If it recurs on this host, leave it out with --exclude.",
    ),
    KnownCause(
        FailureKind.EXCEPTION,
        r"illegal memory access|device-side assert triggered|an illegal instruction was|misaligned address"
        r"|the launch timed out",
        "one of its own CUDA kernels failed.",
        "Often an index is out of range, such as a token beyond the vocabulary. CUDA_LAUNCH_BLOCKING=1 shows where.",
    ),
    KnownCause(
        FailureKind.HOST_MEMORY,
        r"\bMemoryError|can't allocate memory|Cannot allocate memory|std::bad_alloc",
        "the host ran out of memory.",
        "Ask for more with --mem, or lower batch_size.",
    ),
    KnownCause(
        FailureKind.DISK,
        r"No space left on device|Disk quota exceeded|File too large",
        "the disk is full.",
        "Free some space, or set --save_total_limit; then resume.",
    ),
    KnownCause(
        FailureKind.STORAGE,
        r"Input/output error|Stale file handle|Transport endpoint is not connected: '",
        "a read or a write failed.",
        "Resume once the file system works.",
    ),
    KnownCause(
        FailureKind.PORT,
        r"EADDRINUSE|[Aa]ddress already in use",
        "the rendezvous port is in use.",
        "Choose another --master_port, or leave it out.",
    ),
    KnownCause(
        FailureKind.NETWORK,
        r"NET/IB ?: Got (completion|CQE)|Call to ibv_\w+ failed|NET/IB ?: .*Got async (error|event)",
        "an InfiniBand or RoCE connection failed.",
        "Check the ports of this host and its peer with ibstat; on RoCE, also NCCL_IB_GID_INDEX.",
    ),
    LOST_CONTACT,
    KnownCause(
        FailureKind.NON_FINITE,
        r"(?i:\b(nan|non-finite) loss|loss (is|became) (nan|inf))",
        "the loss is not finite.",
        "Lower --lr.",
    ),
]
