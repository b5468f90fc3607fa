"""`bayesimg-ica`: probabilistic ICA, with the flags of melodic."""

import contextlib
from typing import Any

import click

from bayesimg import __version__
from bayesimg.cli.base import Command
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import (
    IGNORED_OPTIONS,
    add_ignored_options,
    add_options,
    add_verbose_options,
    combine_decorators,
)
from bayesimg.errors import InputError
from bayesimg.workflows.ica.arguments import OUTPUT_GROUPS, IcaArguments

_REJECTED_FLAGS = {
    **dict.fromkeys(
        ("--tdes", "--tcon", "--tconf", "--sdes", "--scon", "--sconf", "--init_pca"),
        "regress melodic_mix on the design afterwards, or fit the two jointly with --design",
    ),
    **dict.fromkeys(("-f", "--filter"), "regress the columns of melodic_mix out of the data"),
    **dict.fromkeys(("-n", "--numics", "--defl"), "all components are estimated jointly; set -d"),
    **dict.fromkeys(("-O", "--out"), "file names start with melodic; -o names the directory"),
    "--dr_out": "--dr writes every run's time courses and maps to dr/",
    **dict.fromkeys(
        ("--nl1", "--nlconst1", "--nl2", "--nlconst2"), "the nonlinearities' constants are 1"
    ),
    **dict.fromkeys(("--temporal", "--pspec"), "only spatial ICA of time series is implemented"),
    "--smode": "there is no tensor ICA, so there are no session modes",
    "--covarweight": "voxels are weighted by their noise alone",
    "--logpower": "melodic_FTmix holds the power itself",
    "--remove_deriv": "no regressors are removed",
    "--spca": "the eigenvectors are not smoothed",
    "--smooth_pm": "probability maps are not smoothed; bayesimg-mixture has a spatial prior",
    "--insta_fn": "seed correlation maps are not computed",
    "--keep_meanvol": "each voxel's mean is always removed",
    "--remove_meantc": "regress the global signal out of the data first",
    "--rescale_nht": "maps are always rescaled to their fitted null; --no_mm gives the unscaled z",
}
_IGNORED_SWITCHES = {
    "--CIFTI": "CIFTI-2 is recognised by its content",
    "--update_mask": "only constant and non-finite voxels are excluded from the mask",
    "--sep_vn": "each run is always normalised by its own noise",
    "--sep_whiten": "each run is always whitened by its own noise",
    "--vn2": "there is no second normalisation after a group's reduction",
    "--mod_pca": "a group's principal components are always those of all its runs",
    "--migp": "several runs are always reduced one at a time",
    "--migp_shuffle": "runs are merged in the order given",
    "--Omean": "the mean is always written",
    "--sigchng": "the report always lists the signal change",
    "--allPPCA": "the report always plots every criterion",
    "--varplots": "there is no tensor ICA",
    "--varvals": "there is no tensor ICA",
}
_IGNORED_VALUES = {
    "--maxrestart": "the optimiser is monotonic, so it never restarts",
    "--retryfactor": "the order is never lowered to reach convergence",
    "--repeats": "one start is used; --stability measures the agreement of more",
    "--vn_level": "the noise is estimated from residuals, without a threshold",
    "--migp_factor": "runs are merged one at a time",
    "--econ": "matrix products are always computed in blocks",
    "--epsS": "there is no tensor ICA",
    "--rank1interval": "there is no tensor ICA",
    "--guireport": "the report is one self-contained page",
    "--bgimage": "the report overlays maps on the mean image",
    "--report_maps": "the report chooses its own slices",
}
_EPILOG = """\b
Examples:
  bayesimg-ica -i bold -o bold.ica --Ostats --report
  bayesimg-ica -i runs.txt -m mask -o group.ica -d 25 --stability=10
  bayesimg-ica -i runs.txt --ICs=group.ica/melodic_IC --dr -o subjects
  bayesimg-ica -i bold -o task.ica --design=design.mat --con=design.con
  bayesimg-ica --ICs=maps --mix=time_courses.txt -o thresholded --Ostats
"""


class _UnconvergedError(click.ClickException):
    """Has a distinct exit status, so that a pipeline can choose to use the results."""

    exit_code = 3


def _parse_probabilities(_: click.Context, __: click.Parameter, text: str) -> tuple[float, ...]:
    with contextlib.suppress(ValueError):
        values = tuple(map(float, text.replace(",", " ").split()))
        if values and all(0 <= value <= 1 for value in values):
            return values
    raise click.BadParameter(
        f"expected probabilities of 0 to 1, without melodic's suffixes n, p and d; found {text}"
    )


def _get_default_output(options: dict[str, Any]) -> str:
    from bayesimg.io.images import strip_image_extension
    from bayesimg.workflows.ica.inputs import split_paths

    first_input = options["data"][0] if options["data"] else str(options["ics"])
    return f"{strip_image_extension(split_paths(first_input)[0])}.ica"


@click.command(cls=Command, rejected_flags=_REJECTED_FLAGS, epilog=_EPILOG, no_args_is_help=True)
@add_options(
    IcaArguments,
    data="-i --in",
    mask="-m --mask",
    remendslices="--remEndslices",
    dim="-d --dim",
    vn="--vn --varnorm",
    epsilon="--eps --epsilon",
    init_ica="--init_ica",
    migpn="--migpN",
    disablemigp="--disableMigp",
    mmthresh=None,
    no_mm="--no_mm",
    ics="--ICs",
    output_directory=None,
    **{f"o{group}": f"--O{group}" for group in (*OUTPUT_GROUPS, "all")},
)
@click.option(
    "-o",
    "--outdir",
    "output_directory",
    metavar="DIRECTORY",
    help="The output directory. [default: INPUT.ica]",
)
@click.option(
    "--mmthresh",
    default="0.5",
    callback=_parse_probabilities,
    metavar="P,...",
    help="Thresholds on the probability that a voxel is not null. [default: 0.5]",
)
@click.option(
    "-a",
    "--approach",
    type=click.Choice(["concat", "symm"]),
    expose_value=False,
    help="Runs are always concatenated in time, and components estimated jointly.",
)
@click.option("--pbsc", is_flag=True, hidden=True)
@combine_decorators(add_ignored_options(reason, flag) for flag, reason in _IGNORED_VALUES.items())
@combine_decorators(
    add_ignored_options(reason, flag, is_flag=True) for flag, reason in _IGNORED_SWITCHES.items()
)
@add_verbose_options("--verbose -v", "--debug")
@click.version_option(
    __version__, "-V", "--copyright", message="bayesimg %(version)s, MIT licence", hidden=True
)
def ica(*, pbsc: bool, **options: Any) -> None:
    """Decompose functional runs into spatially independent components, and threshold their maps."""
    if pbsc:
        if options["vn"]:
            raise InputError("--pbsc is not supported with --vn: omit both")
        click.get_current_context().meta[IGNORED_OPTIONS] += (
            "--pbsc has no effect: variance normalisation removes each voxel's units",
        )
    options["output_directory"] = options["output_directory"] or _get_default_output(options)
    result = invoke_workflow("run_ica", options)
    if not result.values["converged"]:
        raise _UnconvergedError(
            f"ICA did not converge; {result.output_directory} holds the last iteration, and "
            "components.tsv lists the unconverged components"
        )
