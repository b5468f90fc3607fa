"""A simulated BIDS study for `run_bids`."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.analyses.distortion.encoding import PhaseEncoding, Readout
from bayesimg.arrays import Floats
from bayesimg.geometry.grid import Grid
from bayesimg.io.images import create_grid
from bayesimg.io.output_collection import OutputCollection
from bayesimg.io.tables import format_table
from bayesimg.io.template import open_template
from bayesimg.pipelines.files import format_json
from bayesimg.simulation import study
from bayesimg.simulation.head import create_head_grid
from bayesimg.workflows.simulation_arguments import SimulationArguments

_TR, _BLOCK_SECONDS, _PAIR_COUNT, _DIRECTION_COUNT = 2.0, 10.0, 6, 12
_ECHO_TIMES = 0.005, 0.00746
_ACTIVATION, _PERFUSION_EXCESS = 0.03, 40.0
# The total readout time times the voxel size, so that shifts in mm are the same on any grid.
_READOUT_MM_PER_HZ = 0.1


@dataclass(frozen=True)
class StudySettings:
    """The size of a simulated study. Without `has_effects`, no condition or group has an effect."""

    subject_count: int = 10
    voxel_size: float = 4.0
    t1_voxel_size: float = 2.0
    volume_count: int = 48
    noise_sd: float = 8.0
    has_effects: bool = True
    modalities: tuple[str, ...] = ("bold", "asl", "dwi")
    seed: int = 0


@functools.lru_cache(1)
def _read_template() -> study.StudyTemplate:
    head = open_template("T1_head_2mm")
    mask, *priors = (
        open_template(f"{name}_2mm").read_volume() for name in ("brain_mask", "csf", "gm", "wm")
    )
    return study.StudyTemplate(head.read_volume(), mask, np.array(priors), head.grid)


def _compute_response(onsets: Floats, times: Floats) -> Floats:
    """Return the response to blocks, by the double-gamma function, with a plateau of 1."""
    from scipy.special import gammainc

    def integrate(delays: Floats) -> Floats:
        return (6 * gammainc(6, delays.clip(0)) - gammainc(16, delays.clip(0))) / 5

    delays = times[..., None] - onsets
    return (integrate(delays) - integrate(delays - _BLOCK_SECONDS)).sum(axis=-1)


class _SubjectWriter:
    """Adds a subject's files. Each image is simulated when it is written."""

    def __init__(self, outputs: OutputCollection, settings: StudySettings, index: int) -> None:
        self._outputs, self._settings, self._index = outputs, settings, index
        self._name = f"sub-{index + 1:02}"
        self._rng = np.random.default_rng([settings.seed, index])
        self._time = round(_READOUT_MM_PER_HZ / settings.voxel_size, 5)
        self._grid = create_head_grid(settings.voxel_size)

    def _get_path(self, name: str) -> str:
        return f"{self._name}/{name.replace('/', f'/{self._name}_')}"

    def _add_scan(
        self,
        name: str,
        scan: Callable[[study.SimulatedSubject], Iterable[Floats]],
        volume_count: int,
        sidecar: dict[str, Any],
        grid: Grid | None = None,
    ) -> None:
        grid = create_grid((grid or self._grid).shape, (grid or self._grid).affine, "scanner")
        grid.header["pixdim"][4] = sidecar.get("RepetitionTime", 1)
        seed = int(self._rng.integers(2**32))

        def generate_volumes() -> Iterable[Floats]:
            return scan(_create_subject(self._settings, self._index).reseed(seed))

        self._outputs.add_volumes(self._get_path(name), generate_volumes, volume_count, grid)
        self._outputs.add_text(f"{self._get_path(name)}.json", format_json(sidecar))

    def _describe_readout(self, sign: int) -> tuple[Readout, dict[str, Any]]:
        sidecar = {
            "PhaseEncodingDirection": "j-" if sign < 0 else "j",
            "TotalReadoutTime": self._time,
        }
        return Readout(PhaseEncoding(1, sign), self._time), sidecar

    def add_anatomy(self) -> None:
        grid = create_head_grid(self._settings.t1_voxel_size)
        self._add_scan("anat/T1w", lambda s: [s.scan_t1()], 1, {"MagneticFieldStrength": 3}, grid)

    def add_field_map(self) -> None:
        delta_te, state = _ECHO_TIMES[1] - _ECHO_TIMES[0], self._rng.bit_generator.state
        sidecar = {
            "EchoTime1": _ECHO_TIMES[0],
            "EchoTime2": _ECHO_TIMES[1],
            "B0FieldIdentifier": "gre",
        }
        self._add_scan("fmap/magnitude1", lambda s: s.scan_field_map(delta_te)[:1], 1, {})
        self._rng.bit_generator.state = state  # both images are of one scan
        self._add_scan("fmap/phasediff", lambda s: s.scan_field_map(delta_te)[1:], 1, sidecar)

    def add_bold(self) -> None:
        count, slice_count = self._settings.volume_count, self._grid.shape[2]
        order = np.argsort([*range(0, slice_count, 2), *range(1, slice_count, 2)])
        slice_times = (order * _TR / slice_count).round(4)
        onsets = np.arange(4, count * _TR - _BLOCK_SECONDS, 2 * _BLOCK_SECONDS)
        names = np.resize(self._rng.permutation(["face", "house"]), len(onsets))
        times = _TR * np.arange(count)[:, None] + slice_times
        amplitudes = _ACTIVATION * self._settings.has_effects * self._rng.normal(1, 0.2, 2)
        responses = {
            name: amplitude * _compute_response(onsets[names == name], times)
            for name, amplitude in zip(("face", "house"), amplitudes, strict=True)
        }
        readout, sidecar = self._describe_readout(-1)
        sidecar |= {"TaskName": "faces", "RepetitionTime": _TR, "B0FieldSource": "gre"}
        sidecar["SliceTiming"] = slice_times.tolist()
        self._add_scan(
            "func/task-faces_bold", lambda s: s.scan_bold(responses, readout), count, sidecar
        )
        events: dict[str, Any] = {
            "onset": onsets,
            "duration": [_BLOCK_SECONDS] * len(onsets),
            "trial_type": names,
        }
        self._outputs.add_text(self._get_path("func/task-faces_events.tsv"), format_table(events))

    def add_asl(self) -> None:
        excess = _PERFUSION_EXCESS * self._settings.has_effects * (self._index % 2)
        readout, sidecar = self._describe_readout(-1)
        sidecar |= {
            "ArterialSpinLabelingType": "PCASL",
            "MagneticFieldStrength": 3,
            "MRAcquisitionType": "3D",
            "LabelingDuration": study.LABEL_SECONDS,
            "PostLabelingDelay": study.DELAY_SECONDS,
            "BackgroundSuppression": False,
            "M0Type": "Included",
            "RepetitionTimePreparation": 8.0,
            "TotalAcquiredPairs": _PAIR_COUNT,
            "B0FieldSource": "gre",
        }
        types = ["m0scan", *["control", "label"] * _PAIR_COUNT]
        self._add_scan(
            "perf/asl", lambda s: s.scan_asl(excess, _PAIR_COUNT, readout), len(types), sidecar
        )
        self._outputs.add_text(
            self._get_path("perf/aslcontext.tsv"), format_table({"volume_type": types})
        )

    def add_diffusion(self) -> None:
        heights = (np.arange(_DIRECTION_COUNT) + 0.5) / _DIRECTION_COUNT
        angles, radii = np.pi * (3 - 5**0.5) * np.arange(_DIRECTION_COUNT), np.sqrt(1 - heights**2)
        vectors = np.column_stack([radii * np.cos(angles), radii * np.sin(angles), heights])
        vectors = np.vstack([np.zeros((2, 3)), vectors])
        (forward, sidecar), (reverse, other) = map(self._describe_readout, (-1, 1))
        sidecar |= {"B0FieldIdentifier": "pair", "B0FieldSource": "pair"}
        other |= {"B0FieldIdentifier": "pair"}
        self._add_scan(
            "dwi/dwi", lambda s: s.scan_diffusion(vectors, forward), len(vectors), sidecar
        )
        self._add_scan(
            "fmap/dir-PA_epi", lambda s: s.scan_diffusion(vectors[:1], reverse), 1, other
        )
        b_values = study.B_VALUE * vectors.any(axis=1)
        for extension, rows in (("bval", [b_values]), ("bvec", (vectors * [-1, 1, 1]).T)):
            text = "".join(" ".join(f"{value + 0:.6g}" for value in row) + "\n" for row in rows)
            self._outputs.add_text(self._get_path(f"dwi/dwi.{extension}"), text)


@functools.lru_cache(1)
def _create_subject(settings: StudySettings, index: int) -> study.SimulatedSubject:
    rng = np.random.default_rng([settings.seed, index, 1])
    sizes = settings.t1_voxel_size, settings.voxel_size
    return study.SimulatedSubject(rng, _read_template(), sizes, settings.noise_sd)


def add_study(outputs: OutputCollection, settings: StudySettings) -> None:
    """Add a raw study. Even-numbered subjects are patients, with a focal excess of perfusion."""
    description = {"Name": "A simulated study", "BIDSVersion": "1.10.0"}
    outputs.add_text("dataset_description.json", format_json(description))
    indices = range(settings.subject_count)
    participants = {
        "participant_id": [f"sub-{index + 1:02}" for index in indices],
        "group": [("controls", "patients")[index % 2] for index in indices],
    }
    outputs.add_text("participants.tsv", format_table(participants))
    centres = dict(zip("xyz", zip(*study.EFFECT_CENTRES.values(), strict=True), strict=True))
    outputs.add_text(
        "sourcedata/effects.tsv", format_table({"name": study.EFFECT_CENTRES} | centres)
    )
    for index in indices:
        writer = _SubjectWriter(outputs, settings, index)
        writer.add_anatomy()
        if {"bold", "asl"} & {*settings.modalities}:
            writer.add_field_map()
        methods = {"bold": writer.add_bold, "asl": writer.add_asl, "dwi": writer.add_diffusion}
        for modality in settings.modalities:
            methods[modality]()


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add a study, and return the arguments that analyse it."""
    size = options.voxel_size or StudySettings.voxel_size
    noise_sd = options.noise or StudySettings.noise_sd
    t1_size = 0.65 * size
    add_study(
        outputs,
        StudySettings(voxel_size=size, t1_voxel_size=t1_size, noise_sd=noise_sd, seed=options.seed),
    )
    return {
        "bids_directory": directory,
        "output_directory": "out",
        "level": "group",
        "resolution": min(max(size, 1), 8),
    }
