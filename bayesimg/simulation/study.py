"""A subject of a whole study: a deformed template, scanned with motion and distortion."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy
from nibabel.affines import from_matvec

from bayesimg.analyses.distortion.correction import Distorter
from bayesimg.analyses.distortion.encoding import Readout
from bayesimg.arrays import Floats
from bayesimg.geometry.affine_parameters import build_affine, build_generators
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.resampling import Resampler, resample_image
from bayesimg.geometry.transforms import AffineTransform, DisplacementField, compose_transforms
from bayesimg.simulation.distortion import add_complex_noise, compute_field
from bayesimg.simulation.head import INTENSITIES, create_head_grid
from bayesimg.simulation.phantom import draw_smooth_field

# In the template's millimetres.
EFFECT_CENTRES = {"face": (38, -58, -8), "house": (-26, -66, 34), "perfusion": (-34, -24, 36)}
EFFECT_SD_MM = 7.0
LABEL_SECONDS = DELAY_SECONDS = 1.8
B_VALUE = 1000.0
_HEAD_RADIUS_MM, _STEP_MM, _POSE_SD_MM = 50.0, 0.15, 1.5
_SCALP_IN_EPI = 0.15
# Fibres radiate from here, in the head's millimetres.
_FIBRE_ORIGIN = np.array([0, 0, -10], np.float32)


@dataclass(frozen=True, eq=False)
class StudyTemplate:
    """The T1 `head`, the brain `mask`, and the priors of CSF, grey and white matter, on `grid`."""

    head: Floats
    mask: Floats
    priors: Floats
    grid: Grid

    @cached_property
    def components(self) -> Floats:
        """The three tissues' fractions, and the T1 intensity outside the brain, [4, x, y, z]."""
        sharpened = np.square(self.priors) + np.array([1e-4, 0, 0], np.float32)[:, None, None, None]
        scale = INTENSITIES["T1"][2] / np.median(self.head[self.priors[2] > 0.9])
        fractions = sharpened / sharpened.sum(axis=0) * self.mask
        return np.array([*fractions, self.head * scale * (1 - self.mask)], np.float32)


def compute_effect(name: str, points: Floats) -> Floats:
    """Return the profile of an effect, whose peak is 1, at the template's `points`, [..., 3]."""
    squares = np.square(points - np.array(EFFECT_CENTRES[name])).sum(axis=-1)
    return np.exp(-squares / (2 * EFFECT_SD_MM**2)).astype(np.float32)


class SimulatedSubject:
    """Scans of one head. Echo-planar scans are on `scan_grid`, and the T1 on the finer `grid`."""

    def __init__(
        self,
        rng: np.random.Generator,
        template: StudyTemplate,
        voxel_sizes: tuple[float, float],
        noise_sd: float,
    ) -> None:
        self._rng, self._noise_sd = rng, noise_sd
        self.grid, self.scan_grid = map(create_head_grid, voxel_sizes)
        coarse = create_head_grid(8.0)
        shifts = 1.5 * np.stack([draw_smooth_field(rng, coarse.shape, 2.5) for _ in range(3)], -1)
        affine = from_matvec(1.12 * np.eye(3) + rng.normal(0, 0.025, (3, 3)), [0, -16, 12])
        transform = compose_transforms(DisplacementField(shifts, coarse), AffineTransform(affine))
        resampler = Resampler(template.grid, self.grid, transform, antialias=True)
        self._components = np.array([resampler.resample_volume(v, 1) for v in template.components])
        points = self.grid.get_voxel_centres()
        self._template_points = transform.map_points(points)
        self._field_hz, self._signal = compute_field(points)

    def reseed(self, seed: int) -> SimulatedSubject:
        """Return the same head, with its own random motion and noise."""
        subject = copy.copy(self)
        subject._rng = np.random.default_rng(seed)
        return subject

    def _mix_tissues(self, values: tuple[float, ...], scalp: float) -> Floats:
        return np.tensordot(np.array([*values[:3], scalp], np.float32), self._components, 1)

    def _add_noise(self, signal: Floats, scale: float = 1.0) -> Floats:
        return np.abs(add_complex_noise(self._rng, signal, scale * self._noise_sd))

    def _draw_poses(self, count: int) -> list[Resampler]:
        """Return a random walk of the head, from a position that differs between scans."""
        steps = self._rng.normal(0, _STEP_MM, (count, 6))
        steps[0] = self._rng.normal(0, _POSE_SD_MM, 6)
        parameters = steps.cumsum(axis=0) * np.repeat([1 / _HEAD_RADIUS_MM, 1], 3)
        matrices = build_affine(parameters, build_generators(6, np.zeros(3)))
        return [Resampler(self.grid, self.scan_grid, AffineTransform(each)) for each in matrices]

    def _blur(self, volume: Floats) -> Floats:
        ratio = self.scan_grid.spacing[0] / self.grid.spacing[0]
        return scipy.ndimage.gaussian_filter(volume, 0.4 * np.sqrt(max(ratio**2 - 1, 0)))

    def _distort(self, volumes: list[Floats], readout: Readout) -> list[Floats]:
        ratio = self.scan_grid.spacing[0] / self.grid.spacing[0]
        distorter = Distorter(self._field_hz * readout.rate * ratio, readout.axis)
        return [self._blur(distorter.distort_volume(each * self._signal)) for each in volumes]

    def scan_t1(self) -> Floats:
        """Return a T1 image with a bias field."""
        coarse = create_head_grid(8.0)
        log_bias = draw_smooth_field(self._rng, coarse.shape, 6.0)
        bias = np.exp(0.08 * resample_image(log_bias, coarse, self.grid, fill_value=None, jobs=1))
        return self._add_noise(self._mix_tissues(INTENSITIES["T1"], 1) * bias, 2)

    def scan_field_map(self, delta_te: float) -> tuple[Floats, Floats]:
        """Return a magnitude, and the phase difference in radians after `delta_te` seconds."""
        pose = self._draw_poses(1)[0]
        image = self._blur(self._mix_tissues(INTENSITIES["EPI"], 2 * _SCALP_IN_EPI) * self._signal)
        magnitude, field = (pose.resample_volume(each, 1) for each in (image, self._field_hz))
        signal = magnitude * np.exp(2j * np.pi * delta_te * field)
        signal = add_complex_noise(self._rng, signal, self._noise_sd)
        return np.abs(signal), np.angle(signal)

    def scan_bold(self, responses: Mapping[str, Floats], readout: Readout) -> Iterator[Floats]:
        """Yield volumes, given each effect's relative signal change, [volume, slice]."""
        baseline = self._mix_tissues(INTENSITIES["EPI"], _SCALP_IN_EPI)
        changes = [baseline * compute_effect(name, self._template_points) for name in responses]
        baseline, *effects = self._distort([baseline, *changes], readout)
        courses = np.stack([*responses.values()], axis=1)
        for pose, weights in zip(self._draw_poses(len(courses)), courses, strict=True):
            volume = pose.resample_volume(baseline, 1)
            for effect, slice_weights in zip(effects, weights, strict=True):
                volume += pose.resample_volume(effect, 1) * slice_weights.astype(np.float32)
            yield self._add_noise(volume)

    def scan_asl(self, excess: float, pair_count: int, readout: Readout) -> Iterator[Floats]:
        """Yield M0 and control-label pairs of pCASL. `excess` is the effect in ml/100g/min."""
        m0 = self._mix_tissues(INTENSITIES["EPI"], _SCALP_IN_EPI)
        perfusion = self._mix_tissues((0, 60, 20), 0) * np.exp(self._rng.normal(0, 0.05))
        perfusion += excess * compute_effect("perfusion", self._template_points)
        # Buxton et al. 1998, equation 5, with arrival at 1.3 s and the consensus constants.
        kinetics = 2 * 1.3 * np.exp(-1.3 / 1.65 - (DELAY_SECONDS - 1.3) / 1.3)
        kinetics *= -np.expm1(-LABEL_SECONDS / 1.3) * 0.85 / 0.9 / 6000
        m0, label = self._distort([m0, m0 * (1 - kinetics * perfusion).astype(np.float32)], readout)
        images = [m0, *[m0, label] * pair_count]
        for pose, image in zip(self._draw_poses(len(images)), images, strict=True):
            yield self._add_noise(pose.resample_volume(image, 1), 0.15)

    def scan_diffusion(self, vectors: Floats, readout: Readout) -> Iterator[Floats]:
        """Yield a volume for each gradient in world coordinates, [volume, 3], where 0 is b = 0."""
        axes = self.grid.get_voxel_centres().astype(np.float32) - _FIBRE_ORIGIN
        axes /= np.linalg.norm(axes, axis=-1, keepdims=True) + 1e-6
        csf, grey, white = INTENSITIES["EPI"][:3]
        images = []
        for vector in vectors.astype(np.float32):
            b = B_VALUE * float(vector @ vector) / 1000
            attenuation = np.exp(-0.4 * b - 1.1 * b * np.square(axes @ vector))
            isotropic = (csf * np.exp(-3 * b), grey * np.exp(-0.85 * b), 0)
            image = self._mix_tissues(isotropic, _SCALP_IN_EPI * np.exp(-b))
            images.append(image + white * self._components[2] * attenuation)
        poses = self._draw_poses(len(images))
        for pose, image in zip(poses, self._distort(images, readout), strict=True):
            yield self._add_noise(pose.resample_volume(image, 1))
