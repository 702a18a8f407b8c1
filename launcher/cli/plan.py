"""`fmlaunch plan`."""

import click

from launcher.api.planning import UnknownShape, forecast_job
from launcher.cli.options import SettingsCommand, json_option, print_json
from launcher.config.layers import Flags
from launcher.console import columns
from launcher.errors import EXIT_FAILED
from launcher.sizing.forecast import Assumptions, Forecast
from launcher.units import GIB, duration, size

SLOW_LAYOUT = 1.25
"""The time is that of a given share of the peak, which a layout that is so far behind the fastest will hardly reach."""
BAR_WIDTH = 60
SYMBOLS = {"weights": "W", "gradients": "G", "optimizer": "O", "activations": "A", "logits": "L", "overhead": "+"}


@click.command("plan", cls=SettingsCommand)
@click.option("--gpu", metavar="NAME", help="A100-40, A100, H100, H200 and others, or a size in GiB. [this machine's]")
@click.option("--mfu", default=Assumptions.mfu, show_default=True, help="Share of the GPU's peak to assume.")
@click.option(
    "--node_mtbf_days",
    type=float,
    default=Assumptions.node_mtbf_days,
    show_default=True,
    help="Days between failures of one node.",
)
@json_option
def plan_command(
    flags: Flags, extra_args: list[str], gpu: str | None, mfu: float, node_mtbf_days: float, as_json: bool
) -> int:
    """Say whether a job will fit, and what it will cost."""
    try:
        forecast = forecast_job(flags, extra_args, gpu, Assumptions(mfu, node_mtbf_days))
    except UnknownShape:
        if as_json:
            print_json({"parameters": None, "memory_gib": None, "fits": None, "suggestions": []})
        raise
    if as_json:
        print_json(forecast)
        return 0
    click.echo("\n\n".join([_verdict(forecast), _memory(forecast), columns(_costs(forecast)), *_ways_out(forecast)]))
    return 0 if forecast.fits else EXIT_FAILED


def _verdict(forecast: Forecast) -> str:
    gpu = forecast.gpu
    if not forecast.fits:
        verdict = "does not fit"
    elif max(forecast.memory_range_gib) > gpu.memory_gib:
        verdict = "fits, narrowly"
    else:
        verdict = "fits"
    counts = {"active": forecast.active_parameters, "trained": forecast.trained_parameters}
    fewer = ", ".join(f"{count:,} {word}" for word, count in counts.items() if count != forecast.parameters)
    parameters = f"{forecast.parameters:,} parameters" + (f" ({fewer})" if fewer else "")
    return f"{parameters} in {forecast.precision} on {gpu.count} x {gpu.name}: {verdict}"


def _memory(forecast: Forecast) -> str:
    memory, capacity = forecast.memory_gib, forecast.gpu.memory_gib
    low, high = forecast.memory_range_gib
    scale = BAR_WIDTH / max(capacity, memory["total"])
    bar = "".join(symbol * round(memory[part] * scale) for part, symbol in SYMBOLS.items())
    edge = round(capacity * scale)
    lines = [
        f"Memory per GPU, when fullest: {memory['total']:.1f} of {capacity:.1f} GiB ({low:.1f} to {high:.1f})",
        f"  [{bar[:edge]:.<{edge}}]{bar[edge:]}",
        columns([(symbol, part, f"{memory[part]:6.1f} GiB") for part, symbol in SYMBOLS.items()], "  "),
    ]
    return "\n".join(lines)


def _costs(forecast: Forecast) -> list[tuple[str, str]]:
    rows = []
    if forecast.host_memory_gib:
        reason = "offload is on" if forecast.offload else "for async_save"
        rows.append(("Host memory", f"{size(forecast.host_memory_gib * GIB)} per node ({reason})"))
    disk = f"{size(forecast.checkpoint_gib * GIB)} per checkpoint"
    if forecast.disk_gib:
        disk += f"; the run keeps up to {size(forecast.disk_gib * GIB)}"
    in_all = f"{forecast.tokens:,} in all" if forecast.tokens else "with epochs, the data decides how many in all"
    saving = duration(forecast.save_interval_s)
    if forecast.save_iters:
        saving += f" (--save_iters {forecast.save_iters})"
    return [
        *rows,
        ("Disk", disk),
        ("Tokens", f"{forecast.tokens_per_update:,} per step; {in_all}"),
        ("Time", _time(forecast)),
        ("Speed", _speed(forecast)),
        *([("Fastest", _fastest(forecast))] if forecast.fastest else []),
        ("Save every", f"{saving}, if a node fails every {forecast.node_mtbf_days:g} days"),
    ]


def _fastest(forecast: Forecast) -> str:
    gain = f"{forecast.fastest_gain:.2f} times as fast, " if forecast.fastest_gain else ""
    is_narrow = forecast.fits and max(forecast.memory_range_gib) > forecast.gpu.memory_gib
    notes = [f"{gain}by a rough estimate"]
    if is_narrow:
        notes.append("a narrow fit counts last")
    if (forecast.fastest_gain or 1) > SLOW_LAYOUT and forecast.tokens_per_s:
        notes.append("in your layout, expect to need longer than Time says")
    return f"{forecast.fastest} ({'; '.join(notes)})"


def _speed(forecast: Forecast) -> str:
    speed = forecast.speed
    return (
        f"{'compiled' if speed.compile else 'not compiled'}, with {speed.recomputed_blocks or 'no'} blocks recomputed"
    )


def _time(forecast: Forecast) -> str:
    if not forecast.tokens_per_s:
        return "unknown without the GPU's name"
    text = f"{forecast.tokens_per_s:,.0f} tokens/s, an estimate at {forecast.mfu:.0%} of the peak in any layout"
    if forecast.hours:
        text = f"{duration(forecast.hours * 3600)}, {forecast.gpu_hours:,.0f} GPU-hours: {text}"
    return f"{text} (offload is usually far slower)" if forecast.offload else text


def _ways_out(forecast: Forecast) -> list[str]:
    if forecast.fits:
        return []
    if not forecast.suggestions:
        return ["Nothing fits at this global batch and max_length; raise the first, or lower the second."]
    rows = [
        (one.flags, f"{one.memory_gib:.1f} GiB, offloaded" if one.offload else f"{one.memory_gib:.1f} GiB")
        for one in forecast.suggestions
    ]
    return [f"These fit at the same global batch, the cheapest first:\n{columns(rows, '  ')}"]
