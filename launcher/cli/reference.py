"""Prints docs/settings.md."""

from launcher.config.fields import FieldSpec
from launcher.config.settings import SPECS
from launcher.config.values import as_text

INTRODUCTION = """\
# Settings

`make docs` writes this page from the declarations in `launcher/config/`.

Each is a flag (`--batch_size 2`, `--batch-size=2`) and a key of a train config; [Configs](configs.md) has the
layers and the file format. A star marks the 40 keys of the old wrapper.
"""


def reference_page() -> str:
    groups: dict[str, list[FieldSpec]] = {}
    for spec in SPECS.values():
        groups.setdefault(spec.heading, []).append(spec)
    lines = [INTRODUCTION]
    for title, specs in groups.items():
        lines += [
            f"## {title}\n",
            "| Key | Default | Takes | Meaning |",
            "|---|---|---|---|",
            *map(_row, specs),
            "",
        ]
    return "\n".join(lines)


def _row(spec: FieldSpec) -> str:
    default = "" if spec.default in (None, "", ()) else f"`{as_text(spec.default)}`"
    inert = f" No effect on the bundled entry point: {spec.inert}." if spec.inert else ""
    star = " *" if spec.role == "wrapper" else ""
    return f"| `{spec.key}`{star} | {default} | {spec.expects} | {spec.help}{inert} |"


if __name__ == "__main__":
    print(reference_page(), end="")
