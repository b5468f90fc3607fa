"""Find the BOLD runs that fMRIPrep has preprocessed."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from bayesimg.errors import InputError
from bayesimg.io.bids import Sidecar
from bayesimg.pipelines.arguments import BidsArguments
from bayesimg.pipelines.dataset import Dataset, Scan, format_entities
from bayesimg.pipelines.functional import BoldRun, select_bold_scans
from bayesimg.pipelines.graph import SourceFile
from bayesimg.pipelines.subject_plan import SubjectPlan

_SPACE_KEYS = ("space", "cohort", "res", "den")
_CIFTI_EXTENSION = ".dtseries.nii"


def _get_space(scan: Scan) -> dict[str, str]:
    return {key: value for key, value in scan.entities.items() if key in _SPACE_KEYS}


def _format_space(scan: Scan) -> str:
    return format_entities(_get_space(scan)).removeprefix("space-")


def _is_preprocessed(scan: Scan) -> bool:
    description = scan.entities.get("desc", "preproc" * (scan.extension == _CIFTI_EXTENSION))
    return scan.suffix == "bold" and description == "preproc" and "space" in scan.entities


def select_space(arguments: BidsArguments, scans: Iterable[Scan]) -> str:
    """Return the one space of the preprocessed series that `space` selects."""
    examples = {_format_space(scan): scan for scan in scans if _is_preprocessed(scan)}
    if requested := (arguments.space or "").replace(":", "_"):
        matches = [name for name in examples if f"{name}_".startswith(f"{requested}_")]
        matches = [requested] if requested in examples else matches
    else:
        matches = [name for name in examples if name.startswith("MNI")]
    if len(matches) != 1:
        raise InputError(
            f"`derivatives`: expected preprocessed BOLD series in one space, "
            f"{requested or 'of MNI'}; found {', '.join(examples) or 'none'}: choose with `space`"
        )
    has_meshes = arguments.surface_left and arguments.surface_right
    if examples[matches[0]].extension == _CIFTI_EXTENSION and arguments.fwhm and not has_meshes:
        raise InputError("smoothing CIFTI needs `surface_left` and `surface_right`, or `fwhm=0`")
    return matches[0]


def _find_file(scan: Scan, entities: Mapping[str, str], *endings: str) -> SourceFile:
    paths = [scan.path.with_name(f"{format_entities(entities)}_{ending}") for ending in endings]
    for path in paths:
        if path.exists():
            return SourceFile(path)
    actual = "a broken link" if any(path.is_symlink() for path in paths) else "none"
    raise InputError(f"expected {paths[0].name} beside it, found {actual}")


def _read_timing(scan: Scan, raw_sidecar: Sidecar) -> dict[str, float]:
    """Return the arguments of `run_glm` that the series's own sidecar may lack."""
    key = "RepetitionTime"
    values = [each.get_number(key) for each in (scan.sidecar, raw_sidecar) if key in each]
    if not values or max(values) > 1.01 * min(values) or min(values) <= 0:
        raise InputError(
            f"expected one positive {key} in its sidecar and the raw one, found {values}"
        )
    timing = {"tr": values[0]}
    if "StartTime" not in scan.sidecar and "SliceTiming" in raw_sidecar:
        # fMRIPrep corrects to the middle of the acquisition; uncorrected, that is the mean.
        times = raw_sidecar.get_numbers("SliceTiming")
        timing["slice_time_ref"] = round(float(times.min() + times.max()) / 2 / values[0], 6)
    return timing


def find_preprocessed_runs(
    plan: SubjectPlan, raw: Dataset, scans: Sequence[Scan], space: str
) -> list[BoldRun]:
    """Return the selected runs among a subject's derivative `scans`. Raw images are not read."""
    arguments, runs = plan.arguments, []
    series = [scan for scan in scans if _is_preprocessed(scan) and _format_space(scan) == space]
    for scan in select_bold_scans(plan):
        if not any(each.has_entities(scan.select_entities("echo", "part")) for each in series):
            plan.problems.append(f"{scan.name}: `derivatives` has no series of it in {space}")
    for scan in series:
        entities = scan.select_entities(*_SPACE_KEYS, "desc")
        filters = ((arguments.session_label, "ses"), (arguments.task, "task"))
        if any(labels and entities.get(key) not in labels for labels, key in filters):
            continue
        with plan.collect_problems(scan):
            if "task" not in entities:
                raise InputError("expected the entity task in its name")
            raw_path = f"{scan.relative_path.rpartition('/')[0]}/{format_entities(entities)}_bold"
            raw_sidecar = raw.merge_sidecars(raw.find_inherited_files(raw_path, "bold", ".json"))
            timing, mask = _read_timing(scan, raw_sidecar), None
            if scan.extension != _CIFTI_EXTENSION:
                mask = _find_file(scan, entities | _get_space(scan), "desc-brain_mask.nii.gz")
            endings = (f"desc-confounds_{name}.tsv" for name in ("timeseries", "regressors"))
            confounds = _find_file(scan, entities, *endings)
            paths: list[Path | None] = [None, *raw.find_inherited_files(raw_path, "events", ".tsv")]
            duration = timing["tr"] * scan.shape[3]
            source = scan.to_source()
            runs.append(
                BoldRun(
                    entities, _get_space(scan), source, confounds, mask, paths[-1], duration, timing
                )
            )
    return runs
