"""A moving, distorted pCASL subject with a T1 image and a field map, as BIDS-like files."""

import json
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.affines import from_matvec

from bayesimg.analyses.distortion.correction import Distorter
from bayesimg.geometry.affine_parameters import build_affine, build_generators
from bayesimg.geometry.grid import Grid
from bayesimg.simulation.distortion import compute_field
from bayesimg.simulation.head import SimulatedHead, create_head_grid, simulate_head

GREY_FLOW, WHITE_FLOW = 60.0, 20.0
ECHO_SPACING = 0.0007
# Of CSF, grey matter, white matter, skull, scalp and muscle.
_M0 = np.array([1050.0, 1000, 850, 30, 300, 300])
_STATIC = np.array([100.0, 200, 250, 10, 80, 80])
_BLOOD_M0 = (_M0[1] + _M0[2]) / 2 / 0.9
# Control minus label for each ml/100g/min, by the consensus formula (Alsop et al. 2015).
_SIGNAL = 2 * 0.85 * _BLOOD_M0 * 1.65 * np.exp(-1.8 / 1.65) * -np.expm1(-1.8 / 1.65) / 6000
_LABEL = _SIGNAL * np.array([0, GREY_FLOW, WHITE_FLOW, 0, 0, 0])
_GENERATORS = build_generators(6, np.zeros(3))
_POSE = np.array([0.08, -0.05, 0.06, 4.0, -6.0, 3.0])


@dataclass(frozen=True, eq=False)
class AslSubject:
    """`to_series` maps the head's world coordinates, which are the T1's, to native space."""

    head: SimulatedHead
    grid: Grid
    to_series: np.ndarray

    def compute_fractions(self, head_points):
        """Return the tissue fractions of ASL voxels that are centred on `head_points`."""
        size = self.grid.spacing[0]
        offsets = (np.indices((2, 2, 2)).reshape(3, -1).T - 0.5) * size / 2
        return (
            sum(self.head.compute_fractions(head_points + each, size / 2) for each in offsets) / 8
        )

    def compute_perfusion(self, head_points):
        """Return the perfusion that voxelwise calibration measures, and the fraction of tissue."""
        fractions = self.compute_fractions(head_points)
        label, m0 = (np.tensordot(values, fractions, 1) for values in (_LABEL, _M0))
        return label / _SIGNAL * _BLOOD_M0 * 0.9 / np.maximum(m0, 1), fractions[1] + fractions[2]

    def get_native_points(self):
        """Return the head's coordinates at each voxel of native space."""
        affine = np.linalg.solve(self.to_series, self.grid.affine)
        return Grid(self.grid.shape, affine).get_voxel_centres()


def _render_volume(head, grid, to_scan, intensities, sign):
    """Return a noiseless volume that is distorted along j with this `sign`, which may be 0."""
    to_coarse = from_matvec(np.eye(3) / 2, [-0.25] * 3)
    nx, ny, nz = grid.shape
    fine = Grid((2 * nx, 2 * ny, 2 * nz), np.linalg.solve(to_scan, grid.affine @ to_coarse))
    points = fine.get_voxel_centres()
    image = np.tensordot(intensities, head.compute_fractions(points, fine.spacing[0]), 1)
    if sign:
        shifts = sign * compute_field(points)[0] * ECHO_SPACING * ny * 2
        image = Distorter(shifts, 1).distort_volume(image)
    return image.reshape(nx, 2, ny, 2, nz, 2).mean(axis=(1, 3, 5))


def write_subject(
    directory: Path,
    *,
    voxel_size=5.0,
    t1_voxel_size=3.0,
    pair_count=3,
    motion_mm=1.0,
    noise_sd=0.5,
    radiological=True,
    is_distorted=True,
    seed=0,
) -> AslSubject:
    """Write asl, m0, blip, T1, T1_brain, T1_pve_0 to 2, fmap and fmap_brain into `directory`."""
    rng = np.random.default_rng(seed)
    head, grid = simulate_head(rng), create_head_grid(voxel_size, radiological=radiological)

    def save_image(name, array, image_grid, **sidecar):
        nib.Nifti1Image(np.float32(array), image_grid.affine).to_filename(directory / f"{name}.nii")
        if sidecar:
            (directory / f"{name}.json").write_text(json.dumps(sidecar))

    def render_scan(intensities, sign, scale):
        movement = scale * motion_mm * rng.standard_normal(6) * np.repeat([1 / 100, 0.6], 3)
        to_scan = build_affine(_POSE + movement, _GENERATORS)
        image = _render_volume(head, grid, to_scan, intensities, sign * is_distorted)
        return image + noise_sd * rng.standard_normal(grid.shape)

    readout = {"PhaseEncodingDirection": "j-", "EffectiveEchoSpacing": ECHO_SPACING}
    volumes = [
        render_scan(_STATIC - _LABEL * (index % 2 == 0), -1, index != pair_count)
        for index in range(2 * pair_count)
    ]
    save_image("asl", np.stack(volumes, axis=3), grid, **readout)
    save_image("m0", render_scan(_M0, -1, 2), grid, **readout)
    save_image("blip", render_scan(_M0, 1, 2), grid, **readout | {"PhaseEncodingDirection": "j"})

    t1_grid = create_head_grid(t1_voxel_size, radiological=radiological)
    fractions = head.compute_fractions(t1_grid.get_voxel_centres(), t1_voxel_size)
    t1, brain = head.render_image(rng, t1_grid), fractions[:3].sum(axis=0) > 0.5
    save_image("T1", t1, t1_grid)
    save_image("T1_brain", t1 * brain, t1_grid)
    for index in range(3):
        save_image(f"T1_pve_{index}", fractions[index], t1_grid)
    to_head = build_affine(-_POSE / 2, _GENERATORS)
    points = Grid(grid.shape, to_head @ grid.affine).get_voxel_centres()
    fractions = head.compute_fractions(points, voxel_size)
    brain = fractions[:3].sum(axis=0) > 0.5
    save_image("fmap", 2 * np.pi * compute_field(points)[0] * brain, grid)
    save_image("fmap_brain", np.tensordot(_M0, fractions, 1) * brain, grid)
    return AslSubject(head, grid, build_affine(_POSE, _GENERATORS))
