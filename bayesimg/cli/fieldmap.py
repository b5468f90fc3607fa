"""`bayesimg-fieldmap`: the flags of topup, and the arguments of fsl_prepare_fieldmap."""

import re
from pathlib import Path
from typing import Any

import click

from bayesimg.cli.base import Command, CommandWithSubcommands, require_output
from bayesimg.cli.comma_lists import split_paths
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import (
    IGNORED_OPTIONS,
    add_ignored_options,
    add_options,
    add_verbose_options,
)
from bayesimg.errors import InputError
from bayesimg.workflows.fieldmap.arguments import FieldmapArguments, FieldmapPrepareArguments

_EPILOG = """\b
Examples:
  bayesimg-fieldmap --imain=b0s --datain=acquisition.txt --out=topup --fout=field --iout=corrected
  bayesimg-fieldmap --imain=sub-01_dir-AP_epi --imain=sub-01_dir-PA_epi --out=topup
"""
_PRESET_PATTERN = re.compile(r"b02b0(_\w+)?(\.cnf)?")
_TUNING_REASON = "resolution, regularisation and intensity scaling come from the data"
_TUNING_FLAGS = (
    *("--warpres", "--subsamp", "--fwhm", "--miter", "--lambda", "--ssqlambda", "--regmod"),
    *("--minmet", "--splineorder", "--numprec", "--interp", "--scale", "--regrid"),
)


def _read_config(name: str) -> str | None:
    """Check a configuration file or FSL's preset, and return any value of --estmov in it."""
    from bayesimg.io.text import read_option_file

    click.get_current_context().meta[IGNORED_OPTIONS] += (
        f"--config has no effect but for its --estmov: {_TUNING_REASON}",
    )
    if not Path(name).is_file() and _PRESET_PATTERN.fullmatch(Path(name).name):
        return None
    settings = dict(word.partition("=")[::2] for word in read_option_file(name, "--config"))
    if unknown := [key for key in settings if key not in (*_TUNING_FLAGS, "--estmov")]:
        raise InputError(f"--config: {name}: expected topup's tuning options, found {unknown[0]}")
    return settings.get("--estmov")


def _is_motion_disabled(estmov: str) -> bool:
    if not re.fullmatch(r"[01](,[01])*", estmov):
        raise InputError(f"--estmov: expected 0 or 1 for each level, found {estmov}")
    return "1" not in estmov


@click.command("fsl_prepare_fieldmap", cls=Command, no_args_is_help=True)
@click.argument("scanner", type=click.Choice(["SIEMENS"], case_sensitive=False), expose_value=False)
@click.argument("phase")
@click.argument("magnitude")
@click.argument("out", metavar="PATH", required=False)
@click.argument("delta_te", type=float, required=False)
@add_options(
    FieldmapPrepareArguments, phase=None, magnitude=None, out=None, delta_te=None, seed=None
)
def prepare_fieldmap(**options: Any) -> None:
    """Compute a field in rad/s, and its SD, from a phase difference or two phase images.

    PATH names the field. DELTA_TE is the echo time difference in ms, unless sidecars give it.

    \b
    Examples:
      bayesimg-fieldmap fsl_prepare_fieldmap SIEMENS phasediff magnitude_brain fieldmap 2.46
      bayesimg-fieldmap fsl_prepare_fieldmap SIEMENS phase1 magnitude1 fieldmap --phase2=phase2
    """
    require_output(options, "PATH", "out")
    invoke_workflow("run_fieldmap_prepare", options)


@click.command(
    cls=CommandWithSubcommands, commands=[prepare_fieldmap], epilog=_EPILOG, no_args_is_help=True
)
@add_options(FieldmapArguments, jobs="--jobs --nthr")
@click.option("--config", metavar="FILE", help="FSL's preset or file. Only its --estmov counts.")
@click.option("--estmov", metavar="0|1", help="0 means --no-motion.")
@add_ignored_options(_TUNING_REASON, *_TUNING_FLAGS)
@add_verbose_options("--verbose -v")
def fieldmap(config: str | None, estmov: str | None, **options: Any) -> None:
    """Estimate the off-resonance field, its SD and head motion from oppositely encoded scans."""
    from bayesimg.io.images import strip_image_extension

    configured = config and _read_config(config)
    options["no_motion"] |= _is_motion_disabled(estmov or configured or "1")
    options["imain"] = split_paths(options["imain"])
    if not (options["out"] or options["output_directory"]):
        options["out"] = strip_image_extension(options["imain"][0])
    invoke_workflow("run_fieldmap", options)
