"""Match field maps to scans, and estimate each field once."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.analyses.distortion.encoding import validate_echo_spacing, validate_readout_time
from bayesimg.analyses.distortion.phase_units import validate_echo_time
from bayesimg.errors import InputError
from bayesimg.geometry.grid import Grid
from bayesimg.io.images import open_image
from bayesimg.io.readouts import read_field_scale
from bayesimg.io.tables import read_column
from bayesimg.pipelines.context import StepContext, create_image, read_volume
from bayesimg.pipelines.dataset import Scan
from bayesimg.pipelines.graph import SourceFile, Step
from bayesimg.pipelines.subject_plan import SubjectPlan, format_prefix, format_step_name

FIELD_SUFFIXES = ("phasediff", "phase1", "phase2", "fieldmap", "epi", "m0scan")
MAGNITUDE_SUFFIXES = ("magnitude", "magnitude1", "magnitude2")
MAX_UNWEIGHTED_B_VALUE = 50
_DIRECTION_KEY = "PhaseEncodingDirection"
_MAX_VOLUMES_PER_SCAN = 2
_REMEDY = "correct the sidecars, or pass `ignore=fieldmaps`"


def read_direction(scan: Scan) -> str:
    """Return the phase-encoding direction, as BIDS spells it."""
    return scan.sidecar.get_choice(_DIRECTION_KEY, ("i", "j", "k", "i-", "j-", "k-"))


def read_readout_fields(scan: Scan) -> dict[str, Any]:
    """Return the checked sidecar fields that describe a scan's distortion."""
    sidecar, spacing_key, time_key = scan.sidecar, "EffectiveEchoSpacing", "TotalReadoutTime"
    fields: dict[str, Any] = {_DIRECTION_KEY: read_direction(scan)}
    for key, validate in ((spacing_key, validate_echo_spacing), (time_key, validate_readout_time)):
        if key in sidecar:
            fields[key] = sidecar.get_number(key)
            validate(fields[key], sidecar.describe_source(key))
    if len(fields) == 1:
        raise InputError(f"distortion correction needs {time_key} or {spacing_key}, found neither")
    if len(fields) == 3:
        line_count = scan.shape["ijk".index(fields[_DIRECTION_KEY][0])]
        expected = fields[spacing_key] * (line_count - 1)
        if abs(fields[time_key] / expected - 1) > 0.1:
            raise InputError(
                f"{time_key} is {fields[time_key]:g} s, but {spacing_key} and {line_count} lines "
                f"give {expected:g} s"
            )
    return fields


def _has_opposite_directions(scans: Sequence[Scan]) -> bool:
    directions = {read_direction(scan) for scan in scans}
    return any({axis, f"{axis}-"} <= directions for axis in "ijk")


def _save_field(context: StepContext, field_hz: Any, magnitude: Any, mask: Any, grid: Grid) -> None:
    context.save_array("fieldmap.nii.gz", field_hz.astype(np.float32), grid)
    context.save_text("fieldmap.json", {"Units": "Hz"})
    context.save_array("magnitude.nii.gz", magnitude, grid)
    context.save_array("brain.nii.gz", np.where(mask, magnitude, 0), grid)
    context.add_slices("The field map's magnitude, with its mask", magnitude, grid, outline=mask)
    settings = {"colours": "RdBu_r", "units": "Hz", "signed": True}
    context.add_slices("The field", np.where(mask, field_hz, 0), grid, outline=mask, **settings)
    context.add_measure("SD of the field (Hz)", field_hz[mask].std())


def _extract_mask(context: StepContext, magnitude: Any, grid: Grid) -> Any:
    result = context.run_workflow("brainmask", create_image(magnitude, grid), nooutput=True)
    return read_volume(result.maps["brain_mask"])[0] > 0


def estimate_field_from_phase(
    context: StepContext, phases: Sequence[Path], magnitude: Path
) -> None:
    """Write the field of a phase difference, or of two phase images."""
    volume, grid = read_volume(magnitude)
    brain = create_image(np.where(_extract_mask(context, volume, grid), volume, 0), grid)
    phase2 = phases[1] if len(phases) > 1 else None
    result = context.run_workflow("fieldmap_prepare", phases[0], brain, phase2=phase2)
    field, mask = (read_volume(result.maps[name])[0] for name in ("fieldmap", "mask"))
    _save_field(context, field / (2 * np.pi), volume, mask > 0, grid)


def import_field(context: StepContext, fieldmap: Path, magnitude: Path) -> None:
    """Write a field that the scanner computed."""
    volume, grid = read_volume(magnitude)
    image = open_image(fieldmap, "the field map", open_image(magnitude, "its magnitude"))
    field_hz = np.nan_to_num(image.read_volume()) * read_field_scale(image) / (2 * np.pi)
    _save_field(context, field_hz, volume, _extract_mask(context, volume, grid), grid)


def estimate_field_from_opposites(context: StepContext, scans: Sequence[dict[str, Any]]) -> None:
    """Write the field of oppositely encoded scans, in the position of the first."""
    paths = []
    for number, scan in enumerate(scans, 1):
        image, indices = open_image(scan["image"], "the scan"), scan["indices"]
        volumes = [each.copy() for k, each in enumerate(image.iterate_volumes()) if k in indices]
        paths.append(context.save_array(f"scan{number}.nii.gz", np.stack(volumes, 3), image.grid))
        context.save_text(f"scan{number}.json", scan["readout"])
    result = context.run_workflow("fieldmap", paths)
    context.copy_panels(result)
    field_hz, grid = read_volume(result.maps["field"])
    magnitude = np.maximum(open_image(result.maps["corrected"], "the scans").read_mean(), 0)
    _save_field(context, field_hz, magnitude, _extract_mask(context, magnitude, grid), grid)


def _select_volumes(scan: Scan) -> list[int]:
    """Return the volumes of `scan` that show the field: unweighted, and in a steady state."""
    if scan.suffix == "bold":
        return [scan.shape[3] // 2]
    if scan.suffix == "asl":
        path = scan.require_companion("aslcontext", ".tsv")
        is_usable = np.equal(read_column(path, "the volume types", "volume_type"), "m0scan")
    elif scan.suffix == "dwi" or scan.find_companions(scan.suffix, ".bval"):
        is_usable = scan.b_values <= MAX_UNWEIGHTED_B_VALUE
    else:
        is_usable = np.ones(scan.shape[3], bool)
    if not is_usable.any():
        raise InputError(f"{scan.name} has no b = 0 or M0 volume to estimate the field from")
    return np.flatnonzero(is_usable)[:_MAX_VOLUMES_PER_SCAN].tolist()


class FieldPlanner:
    """Finds the field of each echo-planar scan of a subject."""

    def __init__(self, plan: SubjectPlan) -> None:
        self._plan = plan
        self._steps: dict[tuple[str, ...], Step] = {}
        self._is_ignored = "fieldmaps" in plan.arguments.ignore
        self._field_maps = [
            scan for scan in plan.scans if scan.datatype == "fmap" and scan.suffix in FIELD_SUFFIXES
        ]

    def _list_targets(self, field_map: Scan) -> list[str]:
        """Return the paths in IntendedFor, relative to the dataset and without extension."""
        subject = f"sub-{self._plan.label}/"
        paths = (
            each.removeprefix("bids::") for each in field_map.sidecar.get_strings("IntendedFor")
        )
        return [subject + path.lstrip("/").removeprefix(subject).split(".nii")[0] for path in paths]

    def _match_by_identifier(self, scan: Scan) -> list[Scan]:
        if not (identifiers := scan.sidecar.get_strings("B0FieldSource")):
            return []
        if len(identifiers) > 1:
            raise InputError(f"expected one B0FieldSource, found {', '.join(identifiers)}")
        sources = [
            other
            for other in self._plan.scans
            if other.datatype in ("fmap", "func", "dwi", "perf")
            and other.suffix not in MAGNITUDE_SUFFIXES
            and other.entities.get("part", "mag") == "mag"
            and identifiers[0] in other.sidecar.get_strings("B0FieldIdentifier")
        ]
        # Converters reuse an identifier in every session.
        sources = [other for other in sources if other.session == scan.session] or sources
        if len({other.session for other in sources}) != 1:
            actual = "several other sessions" if sources else "none"
            raise InputError(
                f"B0FieldSource is {identifiers[0]}: expected images of one session with that "
                f"B0FieldIdentifier, found {actual}; {_REMEDY}"
            )
        return sources

    def _match_by_intention(self, scan: Scan, partner: Scan) -> list[Scan]:
        stems = {each.relative_path.removesuffix(each.extension) for each in (scan, partner)}
        sources = [each for each in self._field_maps if stems & {*self._list_targets(each)}]
        if scan.suffix == "asl":  # an M0 image with the series's own direction is no field map
            sources = [
                each
                for each in sources
                if each.suffix != "m0scan"
                or (_DIRECTION_KEY in each.sidecar and _has_opposite_directions([each, scan]))
            ]
        kinds = {(each.suffix.rstrip("12"), each.entities.get("acq")) for each in sources}
        has_repeats = len({each.suffix for each in sources}) < len(sources)
        is_epi = all(each.suffix in ("epi", "m0scan") for each in sources)
        if (len(kinds) > 1 and not (is_epi and len(sources) == 2)) or (has_repeats and not is_epi):
            names = ", ".join(each.name for each in sources)
            raise InputError(f"expected one field map in IntendedFor, found {names}; {_REMEDY}")
        if sources and is_epi and not _has_opposite_directions(sources):
            return [partner, *sources]
        return sources

    def _check_unassigned_maps(self, scan: Scan) -> None:
        """Reject a field map of the session that may have been meant for the uncorrected `scan`."""
        stems = {each.relative_path.removesuffix(each.extension) for each in self._plan.scans}
        for each in self._field_maps:
            if each.session != scan.session or each.suffix in ("m0scan", "phase2"):
                continue
            if missing := [path for path in self._list_targets(each) if path not in stems]:
                raise InputError(
                    f"it has no field map, and IntendedFor of {each.name} names {missing[0]}, "
                    f"which does not exist; {_REMEDY}"
                )
            if "IntendedFor" not in each.sidecar and not self._is_referenced(each):
                raise InputError(
                    f"it has no field map, and {each.name} is assigned to no scan by IntendedFor "
                    f"or B0FieldSource; {_REMEDY}"
                )

    def _is_referenced(self, field_map: Scan) -> bool:
        identifiers = {*field_map.sidecar.get_strings("B0FieldIdentifier")}
        scans = (each for each in self._plan.scans if each.datatype in ("func", "dwi", "perf"))
        return any(identifiers & {*each.sidecar.get_strings("B0FieldSource")} for each in scans)

    def _find_sibling(self, scan: Scan, *suffixes: str) -> Scan:
        for other in self._plan.scans:
            if other.suffix in suffixes and other.entities == scan.entities:
                _ = other.header
                return other
        raise InputError(f"{scan.name}: expected an image *_{suffixes[0]} beside it, found none")

    def _describe_estimation(self, sources: Sequence[Scan]) -> tuple[Any, dict[str, Any]]:
        """Return the function and the arguments of the step that estimates this field."""
        first, suffixes = sources[0], sorted(each.suffix for each in sources)
        if not {"phasediff", "phase1", "phase2", "fieldmap"} & {*suffixes}:
            scans = []
            for each in sources:
                with self._plan.collect_problems(each):
                    readout, indices = read_readout_fields(each), _select_volumes(each)
                    scans.append(
                        {"image": SourceFile(each.path), "readout": readout, "indices": indices}
                    )
            if len(scans) == len(sources) and not _has_opposite_directions(sources):
                actual = ", ".join(f"{read_direction(each)} in {each.name}" for each in sources)
                raise InputError(f"expected opposite values of {_DIRECTION_KEY}, found {actual}")
            return estimate_field_from_opposites, {"scans": scans}
        if suffixes not in (["fieldmap"], ["phasediff"], ["phase1"], ["phase1", "phase2"]):
            raise InputError(f"expected one field map, found {', '.join(e.name for e in sources)}")
        _ = first.header
        magnitude = SourceFile(self._find_sibling(first, "magnitude1", "magnitude").path)
        if first.suffix == "fieldmap":
            first.sidecar.get_choice("Units", ("Hz", "rad/s", "T"))
            return import_field, {"fieldmap": first.to_source(), "magnitude": magnitude}
        phases, keys = [first], [(first, "EchoTime1"), (first, "EchoTime2")]
        if first.suffix == "phase1":
            phases.append(self._find_sibling(first, "phase2"))
            keys = [(each, "EchoTime") for each in phases]
        for each, key in keys:
            seconds = each.sidecar.get_number(key)
            validate_echo_time(seconds, each.sidecar.describe_source(key), in_ms=False)
        images = [each.to_source() for each in phases]
        return estimate_field_from_phase, {"phases": images, "magnitude": magnitude}

    def _add_step(self, sources: Sequence[Scan]) -> Step:
        if (key := tuple(each.name for each in sources)) not in self._steps:
            function, arguments = self._describe_estimation(sources)
            first = sources[0]
            # Named after its sources, so that the name does not depend on the selected scans.
            entities = first.select_entities("dir", "part", "echo")
            label = "".join(entities.pop(name, "") for name in ("task", "acq"))
            entities["fmapid"] = "".join(filter(str.isalnum, label + first.suffix))
            while format_step_name(entities, "field") in self._plan.graph.steps:
                entities["fmapid"] += "x"
            prefix = format_prefix(entities, "fmap")
            exports = {
                "fieldmap.nii.gz": f"{prefix}_desc-preproc_fieldmap.nii.gz",
                "fieldmap.json": f"{prefix}_desc-preproc_fieldmap.json",
                "magnitude.nii.gz": f"{prefix}_desc-magnitude_fieldmap.nii.gz",
            }
            name = format_step_name(entities, "field")
            self._steps[key] = self._plan.graph.add_step(name, function, exports, **arguments)
        return self._steps[key]

    def find_field(self, scans: Sequence[Scan], partner: Scan | None = None) -> Step | None:
        """Return the step that estimates the field of `scans`, which are corrected together.

        `partner` completes a field map that has only the opposite direction, and is by default
        the scan itself. Diffusion series with opposite directions need no field map.
        """
        if self._is_ignored:
            return None
        matches = [
            self._match_by_identifier(scan) or self._match_by_intention(scan, partner or scan)
            for scan in scans
        ]
        if len(scans) > 1:
            has_directions = all(_DIRECTION_KEY in scan.sidecar for scan in scans)
            if has_directions and _has_opposite_directions(scans):
                matches = [list(scans)]
            elif len({(*(each for each in match if each not in scans),) for match in matches}) > 1:
                raise InputError(
                    "series that are corrected together have different field maps: give them "
                    "different acq entities"
                )
        if not matches[0]:
            self._check_unassigned_maps(scans[0])
            if any(each.session == scans[0].session for each in self._field_maps):
                self._plan.warnings.append(
                    f"{scans[0].name} is not corrected for distortion: no field map is meant for it"
                )
            return None
        if others := [each for each in matches[0] if each.session != scans[0].session]:
            self._plan.warnings.append(
                f"{scans[0].name} is corrected with {others[0].name}, of another session, whose "
                "shim and head position may differ"
            )
        return self._add_step(matches[0])


def list_field_inputs(field: Step | None) -> dict[str, Any]:
    """Return the field-map arguments of `run_register_epi` and `run_asl`."""
    names = {"fmap": "fieldmap", "fmapmag": "magnitude", "fmapmagbrain": "brain"}
    return {key: field / f"{name}.nii.gz" for key, name in names.items()} if field else {}
