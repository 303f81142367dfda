"""The `expertstream` command: one file and one line here per subcommand.

Commands import the library inside their bodies, so that `--help` and `env` answer at once.
"""

import io
import sys
from collections.abc import Sequence

import typer

from expertstream.cli import analyze, bench, chat, env, inspect, plan, run, serve, simulate, trace
from expertstream.cli.output import tell
from expertstream.errors import ExpertStreamError

__all__ = ["main"]

app = typer.Typer(
    help="Run Mixture-of-Experts language models larger than RAM on an ordinary CPU.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # usage errors quote what the user typed, which is not markup
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command()(run.run)
app.command()(chat.chat)
app.command()(serve.serve)
app.command()(bench.bench)
app.command()(plan.plan)
app.command()(inspect.inspect)
app.command()(env.env)
app.command()(trace.trace)
app.command()(analyze.analyze)
app.command()(simulate.simulate)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit. Typer itself ends quietly on Ctrl-C and on a closed pipe."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may outwrite the locale
    try:
        app(arguments, prog_name="expertstream")
    except ExpertStreamError as error:
        tell(f"error: {error}")
        sys.exit(1)
