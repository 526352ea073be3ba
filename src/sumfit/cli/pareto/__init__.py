"""The ``sumfit pareto`` commands."""

import typer

from sumfit.cli.pareto import choosing, learning

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Fit tasks that conflict.")

for command in (
    learning.learn,
    learning.predict,
    choosing.info,
    choosing.prefer,
    choosing.front,
    choosing.minimax,
    choosing.cap,
    choosing.remove,
    learning.merge,
):
    app.command()(command)
