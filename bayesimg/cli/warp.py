"""`bayesimg-warp`: nonlinear registration, with the flags of fnirt."""

import os
import re
from pathlib import Path
from typing import Any

import click

from bayesimg.cli.base import Command
from bayesimg.cli.comma_lists import add_number_list
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import add_ignored_options, add_options, add_verbose_options
from bayesimg.errors import InputError
from bayesimg.workflows.warp.arguments import WarpArguments

_EPILOG = """\b
Examples:
  bayesimg-warp --in=T1 --cout=T1_to_template --iout=T1_standard --report
  bayesimg-warp --in=T1 --ref=other --aff=T1_to_other.mat --fout=field --invout=inverse --sdout=sd
"""
# Whether each of FSL's presets can use our template, which is a T1 image.
_PRESET_HAS_TEMPLATE = {
    "T1_2_MNI152_2mm": True,
    "FA_2_FMRIB58_1mm": False,
    "GM_2_MNI152GM_2mm": False,
}
_TUNING_FLAGS = (
    *("--subsamp", "--miter", "--infwhm", "--reffwhm", "--lambda", "--ssqlambda", "--regmod"),
    *("--splineorder", "--numprec", "--minmet", "--interp"),
)
_INTENSITY_FLAGS = (
    *("--intmod", "--intorder", "--biasres", "--biaslambda", "--estint", "--intin"),
    *("--imprefm", "--impinm"),
)


def _find_config(name: str) -> Path | None:
    directories = [Path()]
    if fsl_directory := os.environ.get("FSLDIR"):
        directories.append(Path(fsl_directory, "etc", "flirtsch"))
    paths = (directory / (name + suffix) for directory in directories for suffix in ("", ".cnf"))
    return next((path for path in paths if path.is_file()), None)


def _resolve_standard_image(name: str) -> str:
    """Return `name`, or else its path among FSL's standard images if it is only there."""
    from bayesimg.io.images import find_images

    standard = str(Path(os.environ.get("FSLDIR", ""), "data", "standard", name))
    return standard if not find_images(name) and find_images(standard) else name


def _read_config(name: str, has_reference: bool) -> list[str]:
    """Return the flags of a configuration file, or of our equivalent of FSL's preset."""
    from bayesimg.io.text import read_option_file

    preset, path = Path(name).name.removesuffix(".cnf"), _find_config(name)
    if path is None and preset in _PRESET_HAS_TEMPLATE:
        if not (has_reference or _PRESET_HAS_TEMPLATE[preset]):
            raise InputError(f"--config={preset} needs --ref, since our template is a T1 image")
        return []
    argv = []
    for word in read_option_file(path or name, "--config"):
        flag, _, value = word.partition("=")
        if flag == "--config":
            raise InputError(f"--config: {path}: expected fnirt's options, found another --config")
        if flag in ("--ref", "--refmask"):
            argv.append(f"{flag}={_resolve_standard_image(value)}")
        # FSL's presets set the spacing that suits its optimiser.
        elif flag != "--warpres" or preset not in _PRESET_HAS_TEMPLATE:
            argv.append("--refderiv" if flag == "--refderiv" else word)
    return argv


class _ConfiguredCommand(Command):
    """A command that takes further options from --config, unless the command line has them."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Put the configured options before `args`."""
        args = [re.sub(r"^--refderiv=.*", "--refderiv", word) for word in args]
        typed, *_ = self.make_parser(ctx).parse_args(list(args))
        flags = {word.partition("=")[0] for word in args}
        if isinstance(name := typed.get("config"), str):
            configured = _read_config(name, "--ref" in flags)
            args = [word for word in configured if word.partition("=")[0] not in flags] + args
        return super().parse_args(ctx, args)


def _is_mask_applied(levels: str | None, flag: str) -> bool:
    if levels is not None and not re.fullmatch(r"[01](,[01])*", levels):
        raise InputError(f"{flag}: expected 0 or 1 for each level, found {levels}")
    return levels is None or "1" in levels


@click.command(cls=_ConfiguredCommand, epilog=_EPILOG, no_args_is_help=True)
@add_options(WarpArguments, in_="--in", warpres=None, jacrange=None)
@add_number_list(WarpArguments, "warpres", "--warpres")
@add_number_list(WarpArguments, "jacrange", "--jacrange")
@click.option("--config", metavar="FILE", expose_value=False, help="FSL's preset, or options.")
@click.option("--applyinmask", metavar="0|1", help="0 at every level disables --inmask.")
@click.option("--applyrefmask", metavar="0|1", help="The same for --refmask.")
@add_ignored_options("the levels and the regularisation come from the data", *_TUNING_FLAGS)
@add_ignored_options("the intensity model is local, and comes from the data", *_INTENSITY_FLAGS)
@add_ignored_options("both images' derivatives are used", "--refderiv", is_flag=True)
@add_verbose_options("--verbose -v")
def warp(**options: Any) -> None:
    """Register an image to a reference by a field that never folds, with its inverse and SD."""
    from bayesimg.io.images import strip_image_extension

    for name in ("inmask", "refmask"):
        if not _is_mask_applied(options.pop(f"apply{name}"), f"--apply{name}"):
            options[name] = None
    if not any(options[name] for name in ("cout", "fout", "output_directory")):
        options["cout"] = f"{strip_image_extension(options['in_'])}_warpcoef"
    invoke_workflow("run_warp", options)
