"""The `fmlaunch` command. Each subcommand is imported only when it is used, which keeps a dry run quick."""

import gc
import importlib
import logging
import os
import signal
import sys

import click
from click.shell_completion import CompletionItem

import launcher
from launcher import console
from launcher.errors import EXIT_BAD_INPUT, EXIT_FAILED, LaunchError, closest

logger = logging.getLogger(__name__)

# Name, and the module of launcher.cli that has NAME_command.
COMMANDS = {
    "run": "run",
    "resume": "run",
    "status": "status",
    "report": "report",
    "sync": "sync",
    "verify": "verify",
    "clean": "clean",
    "logs": "control",
    "stop": "control",
    "plan": "plan",
    "doctor": "doctor",
    "sweep": "sweep",
    "drill": "drill",
    "init": "init",
    "prepare": "data",
    "lr": "data",
    "export": "model",
    "generate": "model",
    "chat": "model",
    "eval": "model",
    "node": "hidden",
    "probe": "hidden",
    "detached": "hidden",
    "pool": "hidden",
    "release": "hidden",
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in COMMANDS:
            module = importlib.import_module(f"launcher.cli.{COMMANDS[cmd_name]}")
            command: click.Command = getattr(module, f"{cmd_name}_command")
            return command
        if ctx.resilient_parsing:
            return None
        public = [name for name, module in COMMANDS.items() if module != "hidden"]
        near = "run" if cmd_name in ("train", "launch", "submit") else closest(cmd_name, public)
        hint = f"Did you mean {near}?" if near else f"For a config, write --config {cmd_name}."
        raise click.UsageError(f"No command {cmd_name!r}. {hint}", ctx)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        launches = args and args[0].startswith("-") and args[0] not in ("-h", "--help", "--version")
        return super().parse_args(ctx, ["run", *args] if launches else args)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        run = self.get_command(ctx, "run")
        if run:
            run.format_options(click.Context(run, ctx), formatter)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        run = self.get_command(ctx, "run")
        if run and incomplete.startswith("-"):
            return run.shell_complete(click.Context(run), incomplete)
        return super().shell_complete(ctx, incomplete)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(launcher.__version__, prog_name="fmlaunch")
def fmlaunch() -> None:
    """Launch, supervise and resume language-model training.

    \b
    fmlaunch --config tiny                      train a small model here, in a minute
    fmlaunch --config 8b --lr 1e-5 --dry-run    print the command, and start nothing
    """


def invoke(args: list[str]) -> int:
    """Runs a command line, and returns its exit status. What the user can act on is shown with no traceback."""
    with console.attached():
        try:
            return int(fmlaunch.main(args, "fmlaunch", standalone_mode=False) or 0)
        except LaunchError as error:
            logger.error(str(error))
            return error.exit_status
        except click.exceptions.NoArgsIsHelpError as error:
            logger.info(error.format_message())
            return EXIT_BAD_INPUT
        except click.UsageError as error:
            logger.error(
                f"{error.format_message()}\n  See {error.ctx.command_path if error.ctx else 'fmlaunch'} --help."
            )
            return EXIT_BAD_INPUT
        except click.Abort:
            return 128 + signal.SIGINT
        except OSError as error:
            cause = error.strerror or str(error)
            logger.error(f"{error.filename}: {cause}" if error.filename else cause)
            return EXIT_FAILED


def main() -> None:
    # Paths need not be UTF-8, nor terminals.
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Collecting among the objects of imports, as they are made and again at exit, is a fifth of a dry run.
    gc.set_threshold(200_000)
    console.attach()  # For good: an on_event command may fail after the run has ended.
    status = invoke(sys.argv[1:])
    gc.freeze()
    sys.exit(status)
