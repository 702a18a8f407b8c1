"""Durations and sizes, read from settings and written for people."""

import math
import re

from launcher.errors import InputError, shorten

GIB = 2**30
SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def parse_time_limit(text: str, where: str = "time") -> int:
    """Seconds, from Slurm's forms (`90`, `1:30:00`, `2-12`) or from such as `1d12h`."""
    word = text.strip().lower()
    if re.fullmatch(r"(\d+(\.\d+)?[dhms])+", word):
        seconds = math.ceil(sum(float(n) * SECONDS[unit] for n, unit in re.findall(r"([\d.]+)(\w)", word)))
    elif match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", word):
        parts = [int(part) for part in match[2].split(":")]
        units = "hms" if match[1] or len(parts) == 3 else "ms"
        seconds = int(match[1] or 0) * 86400 + sum(n * SECONDS[u] for n, u in zip(parts, units, strict=False))
    else:
        seconds = 0
    if not seconds:
        raise InputError(f"{where} cannot be {shorten(text)}.", "It takes minutes, HH:MM:SS, D-HH:MM:SS or 36h.")
    return seconds


def parse_mebibytes(text: str, where: str = "mem") -> int:
    """A bare number counts mebibytes, as in Slurm."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([mgt])i?b?)?", text.strip().lower())
    if not match:
        raise InputError(f"{where} cannot be {shorten(text)}.", "It takes a size such as 500G.")
    return math.ceil(float(match[1]) * {"m": 1, "g": 2**10, "t": 2**20}[match[2] or "m"])


def duration(seconds: float) -> str:
    """Such as `3m 20s`: the two largest units."""
    if seconds < 10:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, days = minutes // 60, minutes // 1440
    if days:
        return f"{days}d {hours % 24}h"
    if hours:
        return f"{hours}h {minutes % 60:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def size(count: float) -> str:
    """Such as `1.5 GiB`, from bytes."""
    for unit, scale in (("TiB", 2**40), ("GiB", GIB), ("MiB", 2**20)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count / 1024:.0f} KiB"
