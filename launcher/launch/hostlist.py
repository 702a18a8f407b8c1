"""Host lists: Slurm's bracket notation, and hostfiles."""

import itertools
import math
import re
from pathlib import Path

from launcher.config.reader import read_text
from launcher.errors import InputError, shorten

MAX_HOSTS = 100_000


def expand_hosts(text: str) -> list[str]:
    """`g[01-03,7],r[1-2]n[1-2]`, expanded without `scontrol`, which containers often lack."""
    bad = InputError(f"Cannot read the host list {shorten(text)}.", "It should read like g[01-04],h7.")
    if re.search(r"[\[\]]", re.sub(r"\[[^\[\]]*\]", "", text)):
        raise bad
    hosts: list[str] = []
    for item in re.findall(r"(?:\[[^\]]*\]|[^,\s\[])+", text):
        choices = []
        for number, part in enumerate(re.split(r"\[(.*?)\]", item)):
            ranges = [re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", span) for span in part.split(",")]
            spans = [(m[1], int(m[2] or m[1])) for m in ranges if m and 0 <= int(m[2] or m[1]) - int(m[1]) < MAX_HOSTS]
            if number % 2 and len(spans) < len(ranges):
                raise bad
            numbers = (str(n).zfill(len(first)) for first, last in spans for n in range(int(first), last + 1))
            choices.append(list(numbers) if number % 2 else [part])
        if len(hosts) + math.prod(map(len, choices)) > MAX_HOSTS:
            raise bad
        hosts += map("".join, itertools.product(*choices))
    return hosts


def read_hostfile(path: Path) -> dict[str, int | None]:
    """Hosts in order, each with its `slots=N` if it has one. Repeated names count once."""
    hosts: dict[str, int | None] = {}
    for line in read_text(path)[0].splitlines():
        if words := line.partition("#")[0].split():
            slots = re.search(r"(?<![\w-])slots\s*=\s*([0-9]+)", line.partition("#")[0])
            for host in expand_hosts(words[0]):
                hosts.setdefault(host, int(slots[1]) if slots else None)
    return hosts
