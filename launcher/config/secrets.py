"""Which variables, and which of a script's flags, are likely to hold a key."""

import re
from collections.abc import Sequence

SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASSWORD|PASSWD|(API|ACCESS|PRIVATE)_?KEY)(_|$)", re.IGNORECASE)
LOGIN_IN_URL = re.compile(r"(?<=://)[^/@\s]+@")
# NAME=value, unless the value comes from a variable, a command or a file.
TRACKER_KEY = re.compile(
    r"""\b(WANDB_API_KEY|MLFLOW_TRACKING_(TOKEN|PASSWORD))=["']?(\$\{\w+:?[-=])?[^\s"'$`}]"""
    r"|\bwandb +login +(--\S+ +)*\w{20}"
    r"""|\bMLFLOW_TRACKING_URI=["']?\w[\w+]*://[^/:@\s]+:[^$`/@\s][^/@\s]*@"""
)
HIDDEN = "***"


def without_logins(text: str) -> str:
    return LOGIN_IN_URL.sub("", text)


def without_secrets(words: Sequence[str]) -> list[str]:
    """A command line, with the values of such flags as --hub_token hidden."""
    shown, is_secret = [], False
    for word in words:
        name, equals, _ = word.partition("=")
        names_secret = bool(SECRET_NAME.search(name.replace("-", "_"))) and (bool(equals) or name.startswith("-"))
        if is_secret and not word.startswith("--"):
            shown.append(HIDDEN)
        else:
            shown.append(f"{name}={HIDDEN}" if names_secret and equals else without_logins(word))
        is_secret = names_secret and not equals
    return shown
