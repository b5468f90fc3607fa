"""The step of an ASL series."""

from pathlib import Path
from typing import Any

from bayesimg.errors import InputError
from bayesimg.io import asl_sidecar
from bayesimg.io.m0scan import find_m0scans
from bayesimg.io.tables import read_column
from bayesimg.pipelines.anatomical import SPACE, AnatomyPlanner
from bayesimg.pipelines.context import StepContext
from bayesimg.pipelines.dataset import Scan
from bayesimg.pipelines.fieldmaps import FieldPlanner, list_field_inputs, read_readout_fields
from bayesimg.pipelines.subject_plan import (
    GroupInput,
    SubjectPlan,
    format_prefix,
    format_step_name,
)

# ASLPrep's names, by oxford_asl's.
_MAP_ENDINGS = {
    "perfusion_calib": "cbf",
    "perfusion_var_calib": "stat-variance_cbf",
    "arrival": "att",
    "mask": "desc-brain_mask",
    "pvcorr/perfusion_calib": "desc-pvGM_cbf",
    "pvcorr/perfusion_wm_calib": "desc-pvWM_cbf",
}
_REGION_TABLE = "native_space/region_analysis.tsv"


def fit_perfusion(context: StepContext, series: Path, fractions: list[Path], **inputs: Any) -> None:
    """Write calibrated perfusion in native and standard space, and its regional means."""
    result = context.run_workflow(
        "asl",
        series,
        mc=True,
        pvcorr=True,
        region_analysis=True,
        structout=False,
        fastsrc=fractions[0].with_name("T1"),
        output_directory=context.directory,
        **inputs,
    )
    context.copy_panels(result, None)
    context.save_text("cbf.json", {"Units": "mL/100g/min"})
    measures = {
        "Mean framewise displacement (mm)": result.values.get("mean_framewise_displacement"),
        "Registration error (mm)": result.values.get("registration_error"),
        "Grey matter perfusion (ml/100g/min)": result.values["means"].get(
            "native_space/perfusion_calib_gm_mean"
        ),
    }
    for name, value in measures.items():
        if value is not None:
            context.add_measure(name, value)


def _check_timing(plan: SubjectPlan, scan: Scan) -> None:
    sidecar, volume_count = scan.sidecar, scan.shape[3]
    with plan.collect_problems(scan):
        sidecar.get_per_volume_values("PostLabelingDelay", volume_count)
    with plan.collect_problems(scan):
        if sidecar.get_choice("ArterialSpinLabelingType", ("PCASL", "CASL", "PASL")) != "PASL":
            sidecar.get_per_volume_values("LabelingDuration", volume_count)
        elif asl_sidecar.has_bolus_cutoff(sidecar):
            asl_sidecar.read_cutoff_bolus(sidecar, volume_count)
    with plan.collect_problems(scan):
        key = "MRAcquisitionType"
        if key in sidecar and sidecar.get_choice(key, ("2D", "3D")) == "2D":
            sidecar.get_slice_times(scan.shape, scan.header.get_dim_info()[2])


def _find_m0scan(plan: SubjectPlan, scan: Scan, volume_types: list[str]) -> Scan | None:
    """Check that the series can be calibrated, and return its M0 image if that is separate."""
    sidecar = scan.sidecar
    kind = sidecar.get_choice("M0Type", ("Separate", "Included", "Estimate", "Absent"))
    if (kind == "Included") != ("m0scan" in volume_types):
        count = volume_types.count("m0scan")
        raise InputError(f"M0Type is {kind}, but its aslcontext lists {count} m0scan volume(s)")
    if kind == "Estimate":
        sidecar.get_number("M0Estimate")
    if kind == "Absent" and (
        sidecar.is_true("BackgroundSuppression") or "control" not in volume_types
    ):
        raise InputError("M0Type is Absent, and no unsuppressed control can calibrate perfusion")
    if kind != "Separate":
        return None
    candidates = [each for each in plan.scans if each.suffix == "m0scan"]
    if len(candidates) != 1 or candidates[0].entities != scan.entities:
        paths = find_m0scans(scan.path, sidecar)
        candidates = [each for each in candidates if each.name in {path.name for path in paths}]
    if len(candidates) != 1:
        actual = ", ".join(each.name for each in candidates) or "none"
        raise InputError(f"M0Type is Separate: expected one m0scan for it, found {actual}")
    _ = candidates[0].header
    return candidates[0]


def _add_step(
    plan: SubjectPlan, scan: Scan, anatomies: AnatomyPlanner, fields: FieldPlanner
) -> None:
    _check_timing(plan, scan)
    context_path = scan.require_companion("aslcontext", ".tsv")
    volume_types = read_column(context_path, "the volume types", "volume_type")
    if len(volume_types) != scan.shape[3]:
        raise InputError(
            f"{context_path.name} lists {len(volume_types)} volumes, expected {scan.shape[3]}"
        )
    companions = [context_path]
    if m0scan := _find_m0scan(plan, scan, volume_types):
        companions += [m0scan.path, *m0scan.to_source().companions]
    anatomy, entities = anatomies.get_anatomy(scan.session), scan.select_entities("part")
    if field := fields.find_field([scan], m0scan):
        read_readout_fields(scan)
    prefix = format_prefix(entities, "perf")
    exports = {_REGION_TABLE: f"{prefix}_seg-CerebrA_cbf.tsv", "cbf.json": f"{prefix}_cbf.json"}
    for name, ending in _MAP_ENDINGS.items():
        exports[f"native_space/{name}.nii.gz"] = f"{prefix}_{ending}.nii.gz"
        exports[f"std_space/{name}.nii.gz"] = f"{prefix}_{SPACE}_{ending}.nii.gz"
    step = plan.graph.add_step(
        format_step_name(entities, "asl"),
        fit_perfusion,
        exports,
        series=scan.to_source(*companions),
        struct=anatomy.head,
        sbrain=anatomy.segmentation / "brain.nii.gz",
        fractions=[anatomy.segmentation / f"T1_pve_{index}.nii.gz" for index in range(3)],
        warp=anatomy.standard / "field.nii.gz",
        **list_field_inputs(field),
    )
    files = {
        "cope": step / "std_space/perfusion_calib.nii.gz",
        "mask": step / "std_space/mask.nii.gz",
        "table": step / _REGION_TABLE,
    }
    key = scan.select_entities("sub", "ses", "run", "dir", "part")
    plan.group_inputs.append(GroupInput("perfusion", key, scan.session, files))


def plan_perfusion(plan: SubjectPlan, anatomies: AnatomyPlanner, fields: FieldPlanner) -> None:
    """Add the step of every selected ASL series."""
    for scan in plan.select_scans("perf", "asl"):
        with plan.collect_problems(scan):
            if "echo" in scan.entities:
                raise InputError("multi-echo ASL is not supported")
            _add_step(plan, scan, anatomies, fields)
