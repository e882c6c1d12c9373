"""The `warpfit` command. Commands import what they need when they run, to keep `--help` quick."""

import atexit
import gc
import sys
import warnings
from typing import Annotated, NoReturn

import typer

from warpfit import __version__
from warpfit.cli.commands.check import check
from warpfit.cli.commands.decompose import cp, tucker
from warpfit.cli.commands.demo import demo
from warpfit.cli.commands.info import info
from warpfit.cli.commands.nmf import nmf
from warpfit.cli.commands.parafac2 import parafac2
from warpfit.cli.commands.programs import programs
from warpfit.cli.commands.spgemm import spgemm
from warpfit.cli.commands.tables import predict, train

app = typer.Typer(
    help="Tensor and matrix learning on GPU kernels.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (cp, tucker, parafac2, nmf, programs, train, predict, spgemm, info, check, demo):
    app.command()(command)

_GC_THRESHOLD = 200_000  # new objects between two collections
# Typer's usage errors come from Click or from its own copy of it, depending on its version.
_UsageError = typer.BadParameter.__mro__[1]


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    if version or context.invoked_subcommand is None:
        print(f"warpfit {__version__}" if version else context.get_help())
        raise typer.Exit


def _report(level: str, message: object) -> None:
    """In one write, so that the lines of several processes do not mix."""
    sys.stderr.write(f"warpfit: {level}: {' '.join(str(message).split())}\n")


def _fail(message: object, status: int) -> NoReturn:
    _report("error", message)
    sys.exit(status)


def main() -> None:
    # Imports make a million objects that all stay alive. The garbage collector's passes over them,
    # with one more at exit, would take longer than a small fit.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _report("warning", message)
        try:
            sys.exit(app(prog_name="warpfit", standalone_mode=False))
        except _UsageError as error:  # type: ignore[misc]
            _fail(f"{error.format_message()} See --help.", 2)
        except OSError as error:
            _fail(f"{error.filename}: {error.strerror}" if error.filename else error, 1)
        except (ValueError, TypeError, OverflowError, MemoryError, ModuleNotFoundError) as error:
            _fail(error, 1)
        except (KeyboardInterrupt, typer.Abort):
            sys.exit(130)
