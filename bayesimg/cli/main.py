"""`bayesimg`: every command under one name."""

import click

from bayesimg import COMMAND_NAMES, PIPELINE_NAMES, __version__
from bayesimg.cli.base import CommandGroup
from bayesimg.cli.commands import get_command
from bayesimg.cli.demo import demo
from bayesimg.cli.fsl_links import fsl_links
from bayesimg.cli.merge import merge
from bayesimg.cli.report import report
from bayesimg.cli.share import share
from bayesimg.cli.simulate import simulate
from bayesimg.cli.warmup import warmup


class _LazyGroup(CommandGroup):
    """Imports only the analysis that is run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*COMMAND_NAMES, *PIPELINE_NAMES, *self.commands])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in COMMAND_NAMES + PIPELINE_NAMES:
            return get_command(cmd_name)
        return self.commands.get(cmd_name)


@click.command(cls=_LazyGroup, commands=[demo, fsl_links, merge, report, share, simulate, warmup])
@click.version_option(__version__, message="bayesimg %(version)s")
def main() -> None:
    """Bayesian analysis of brain MRI. Each analysis is also a command, bayesimg-NAME.

    \b
    Example:
      bayesimg simulate asl -o sim
      bayesimg asl -i sim/sub-01/perf/sub-01_asl.nii.gz -o out --report
    """
