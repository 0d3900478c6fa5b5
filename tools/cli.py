"""The `opwright` command. Commands import what they need late, so that --help is instant."""

import gc
import importlib
import io
import os
import pkgutil
import sys

import typer

from opwright.models.errors import OpwrightError
from opwright.tools import commands, console


def application() -> typer.Typer:
    app = typer.Typer(
        help="Rewrite ONNX models so that they load, and run them on fast custom kernels.",
        epilog="Exit status: 0 fine; 1 the model is not, or cannot be made, legal or equal; "
        "2 a bad call or unreadable input.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for module in pkgutil.iter_modules(commands.__path__):
        app.command(module.name)(importlib.import_module(f"{commands.__name__}.{module.name}").main)
    return app


def main() -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    # A large graph is millions of live objects, so frequent garbage collection only wastes time.
    gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the locale lacks
    try:
        application()(prog_name="opwright")
    except OpwrightError as error:
        if "--json" in sys.argv:
            console.print_json({"error": str(error)})
        console.print_text(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
