"""Host lists: Slurm's bracket notation, and hostfiles."""

import itertools
import os
import re
from pathlib import Path

from launcher.config.reader import read_text
from launcher.errors import InputError, shorten

MAX_HOSTS = 100_000
LONGEST_NAME = 255
# It cannot begin with a dash, so ssh never takes it for an option.
HOST_NAME = r"([\w][\w.-]*@)?[\w:][\w.:%-]*"

Slots = dict[str, int | None]
"""Hosts in order, each with its `slots=N` if it has one."""


def read_hosts(text: str) -> tuple[Slots, list[str]]:
    """The hosts that the setting `hosts` names, as a list or a hostfile; and warnings about that file."""
    text = os.path.expanduser(text)
    if os.path.isfile(text):
        content, warnings = read_text(Path(text))
        hosts = parse_hostfile(content)
    elif "/" in text:
        raise InputError(f"The hostfile {text} does not exist.", "Name a file, or a list such as g[01-04].")
    else:
        hosts, warnings = dict.fromkeys(expand_hosts(text)), []
    for host in hosts:
        if not re.fullmatch(HOST_NAME, host):
            raise InputError(f"{shorten(host)} is not a host name.", "Put options in ~/.ssh/config.")
    return hosts, warnings


def parse_hostfile(content: str) -> Slots:
    """A host, or a list of hosts, on each line. Repeated names count once."""
    hosts: Slots = {}
    count = 0
    for line in content.splitlines():
        line = line.partition("#")[0]
        if line.strip():
            slots = re.search(r"(?<![\w-])slots\s*=\s*([0-9]+)", line)
            listed = expand_hosts(line.split()[0])
            count += len(listed)
            if count > MAX_HOSTS:
                raise _too_many(content)
            for host in listed:
                hosts.setdefault(host, int(slots[1]) if slots else None)
    return hosts


def expand_hosts(text: str) -> list[str]:
    """`g[01-03,7],r[1-2]n[1-2]`, expanded without `scontrol`, which containers often lack."""
    outside_brackets = re.sub(r"\[[^\[\]]*\]", "", text)
    if "[" in outside_brackets or "]" in outside_brackets:
        raise _unreadable(text)
    hosts: list[str] = []
    for item in re.findall(r"(?:\[[^\]]*\]|[^,\s\[])+", text):
        # Plain text and the content of brackets take turns.
        parts = re.split(r"\[(.*?)\]", item)
        choices: list[list[str]] = []
        count = 1
        for at, part in enumerate(parts):
            choices.append(_expand_ranges(part, text) if at % 2 else [part])
            count *= len(choices[-1])
            if len(hosts) + count > MAX_HOSTS:
                raise _too_many(text)
        if count * len(item) > MAX_HOSTS * LONGEST_NAME:
            raise _too_many(text)
        hosts += map("".join, itertools.product(*choices))
    return hosts


def _expand_ranges(ranges: str, whole_list: str) -> list[str]:
    """`01-03,7`. Each number keeps the width of the first of its range."""
    numbers: list[str] = []
    for span in ranges.split(","):
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", span)
        if not match:
            raise _unreadable(whole_list)
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise _unreadable(whole_list)
        if last - first >= MAX_HOSTS - len(numbers):
            raise _too_many(whole_list)
        numbers += (str(number).zfill(len(match[1])) for number in range(first, last + 1))
    return numbers


def _too_many(text: str) -> InputError:
    return InputError(f"Cannot read the host list {shorten(text)}: it is of over {MAX_HOSTS:,} hosts.", "Name fewer.")


def _unreadable(text: str) -> InputError:
    return InputError(f"Cannot read the host list {shorten(text)}.", "It should read like g[01-04],h7.")
