"""`fmlaunch plan`."""

import os

import click

from launcher.cli.options import Flags, SettingsCommand, json_option, print_json
from launcher.config.layers import resolve
from launcher.config.parallel import ParallelDims, batch_layout, check_tensor_parallel
from launcher.console import columns, warn
from launcher.errors import EXIT_FAILED, InputError, LaunchError
from launcher.hardware.gpu_specs import GpuSpec, named_gpu, recognise_gpu
from launcher.launch.plan import LaunchPlan, model_of, plan_for_advice
from launcher.launch.warnings import likely_slips
from launcher.sizing.fit import workload_of
from launcher.sizing.forecast import Assumptions, forecast
from launcher.sizing.shape import FAMILIES
from launcher.storage import Json
from launcher.units import GIB, duration, size

BAR_WIDTH = 60
SYMBOLS = {"weights": "W", "gradients": "G", "optimizer": "O", "activations": "A", "logits": "L", "overhead": "+"}


@click.command("plan", cls=SettingsCommand)
@click.option("--gpu", metavar="NAME", help="A100-40, A100, H100, H200 and others, or a size in GiB. [this machine's]")
@click.option("--mfu", type=click.FloatRange(0.001, 1), default=0.4, help="Share of the GPU's peak to assume. [0.4]")
@click.option(
    "--node_mtbf_days", type=click.FloatRange(0.001, 1e6), default=100, help="Days between failures of one node. [100]"
)
@json_option
def plan_command(
    flags: Flags, extra_args: list[str], gpu: str | None, mfu: float, node_mtbf_days: float, as_json: bool
) -> int:
    """Say whether a job will fit, and what it will cost."""
    plan = plan_for_advice(resolve(flags, extra_args), os.environ)
    card = named_gpu(gpu) if gpu else _detected_card(plan)
    model, job = model_of(plan), plan.job
    check_tensor_parallel(model.text_config, job.parallel.tp_size)
    dims = ParallelDims.of(job.parallel, plan.nnodes * plan.n_gpus)
    setup = workload_of(model, job.parallel, dims, batch_layout(job.batch, dims), job.batch.max_length, card)
    for text in (*plan.settings.warnings, *likely_slips(plan.requested), *model.warnings):
        warn(text)
    if not setup:
        if as_json:
            print_json({"parameters": None, "memory_gib": None, "fits": None, "suggestions": []})
        if not model.config:
            raise LaunchError(f"Cannot judge {model.name}: its config is not here.", "Pass --model_config FILE.")
        raise LaunchError(
            f"Cannot judge this {model.config['model_type']} model.", f"Known: FM9G configs, {', '.join(FAMILIES)}."
        )
    report = forecast(setup, job.batch, job.checkpoint, card, plan.nnodes, Assumptions(mfu, node_mtbf_days)).to_json()
    print_json(report) if as_json else click.echo(_describe(report))
    return 0 if report["fits"] or as_json else EXIT_FAILED


def _detected_card(plan: LaunchPlan) -> GpuSpec:
    memories = [gpu.memory_gib for gpu in plan.gpus if gpu.memory_gib]
    if not memories:
        raise InputError("This machine shows no GPU to plan for.", "Name one: --gpu H100, or a size such as --gpu 48.")
    name = plan.gpus[0].name or "GPU"
    known = recognise_gpu(name) if plan.gpus[0].alias is None else None
    return GpuSpec(name, min(memories), known.tflops if known else None)


def _describe(report: Json) -> str:
    gpu, memory, (low, high) = report["gpu"], report["memory_gib"], report["memory_range_gib"]
    scale = BAR_WIDTH / max(gpu["memory_gib"], memory["total"])
    bar = "".join(symbol * round(memory[part] * scale) for part, symbol in SYMBOLS.items())
    edge = round(gpu["memory_gib"] * scale)
    verdict = "does not fit" if not report["fits"] else "fits" if high <= gpu["memory_gib"] else "fits, narrowly"
    lines = [
        f"{report['parameters']:,} parameters in {report['precision']} on {gpu['count']} x {gpu['name']}: {verdict}",
        "",
        f"Memory a GPU, when fullest: {memory['total']:.1f} of {gpu['memory_gib']:.1f} GiB ({low:.1f} to {high:.1f})",
        f"  [{bar[:edge]:.<{edge}}]{bar[edge:]}",
        columns([(symbol, part, f"{memory[part]:6.1f} GiB") for part, symbol in SYMBOLS.items()], "  "),
        "",
        columns(_costs(report)),
    ]
    if report["suggestions"]:
        rows = [
            (one["flags"], f"{one['memory_gib']:.1f} GiB{', offloaded' * one['offload']}")
            for one in report["suggestions"]
        ]
        lines += ["", "These fit at the same global batch, the cheapest first:", columns(rows, "  ")]
    elif not report["fits"]:
        lines += ["", "Nothing fits at this global batch and max_length; raise the first, or lower the second."]
    return "\n".join(lines)


def _costs(report: Json) -> list[tuple[str, ...]]:
    rows = []
    if report["host_memory_gib"]:
        reason = "offload is on" if report["offload"] else "for async_save"
        rows.append(("Host memory", f"{size(report['host_memory_gib'] * GIB)} a node ({reason})"))
    whole = f"; the run keeps up to {size(report['disk_gib'] * GIB)}" if report["disk_gib"] else ""
    rows.append(("Disk", f"{size(report['checkpoint_gib'] * GIB)} a checkpoint{whole}"))
    total = f"; {report['tokens']:,} in all" if report["tokens"] else "; with epochs, the data decides how many in all"
    rows.append(("Tokens", f"{report['tokens_per_update']:,} an update{total}"))
    if report["tokens_per_s"]:
        speed = f"{report['tokens_per_s']:,.0f} tokens/s at {report['mfu']:.0%} of the peak"
        span = f"{duration(report['hours'] * 3600)}, {report['gpu_hours']:,.0f} GPU-hours: " if report["hours"] else ""
        rows.append(("Time", span + speed + " (offload is usually far slower)" * report["offload"]))
    else:
        rows.append(("Time", "unknown without the GPU's name"))
    flag = f" (--save_iters {report['save_iters']})" if report["save_iters"] else ""
    failing = f"if a node fails every {report['node_mtbf_days']:g} days"
    return [*rows, ("Save every", f"{duration(report['save_interval_s'])}{flag}, {failing}")]
