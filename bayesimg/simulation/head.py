"""A whole head with scalp, skull and neck, defined at every point so that it moves exactly."""

from dataclasses import dataclass

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.transforms import Transform

TISSUES = ("csf", "grey", "white", "skull", "scalp", "muscle")
INTENSITIES = {
    "T1": (220.0, 650.0, 1000.0, 80.0, 1200.0, 520.0),
    "T2": (1500.0, 750.0, 520.0, 60.0, 900.0, 300.0),
    "EPI": (1000.0, 740.0, 560.0, 30.0, 160.0, 120.0),
}
_FIELD_OF_VIEW_MM = np.array([180.0, 216.0, 192.0])
_FOLD_WAVELENGTH_MM, _BIAS_WAVELENGTH_MM = 34.0, 260.0


def create_head_grid(voxel_size: float, *, radiological: bool = True) -> Grid:
    """Return a grid that contains the head. Its determinant is negative if `radiological`."""
    shape = (_FIELD_OF_VIEW_MM // voxel_size).astype(int)
    affine = np.diag([-voxel_size if radiological else voxel_size, voxel_size, voxel_size, 1.0])
    affine[:3, 3] = np.array([0, 0, -12]) - affine[:3, :3] @ (shape - 1) / 2
    return Grid(tuple(map(int, shape)), affine)


def _draw_waves(rng: np.random.Generator, count: int, wavelength_mm: float) -> Floats:
    """Return random wave vectors, each followed by its phase, [count, 4]."""
    vectors = rng.standard_normal((count, 3))
    vectors *= 2 * np.pi / wavelength_mm / np.linalg.norm(vectors, axis=1, keepdims=True)
    vectors *= rng.uniform(0.6, 1.4, (count, 1))
    return np.column_stack([vectors, rng.uniform(0, 2 * np.pi, count)]).astype(np.float32)


def _sum_waves(waves: Floats, points: Floats) -> Floats:
    """Return a smooth field of unit variance at `points`, [..., 3]."""
    phases = points.astype(np.float32) @ waves[:, :3].T + waves[:, 3]
    return np.cos(phases).sum(axis=-1) * (2 / len(waves)) ** 0.5


def _compute_depth(points: Floats, centre: tuple[float, ...], radii: tuple[float, ...]) -> Floats:
    """Return the approximate depth in mm below the surface of an ellipsoid."""
    squares = np.square((points - np.array(centre, np.float32)) / np.array(radii, np.float32))
    radius = np.sqrt(squares @ np.ones(3, np.float32) + 1e-6)
    return (1 - radius) * radius / np.sqrt(squares @ np.array(radii, np.float32) ** -2 + 1e-9)


@dataclass(frozen=True, eq=False)
class SimulatedHead:
    """A head in RAS world coordinates, with the cerebrum near the origin."""

    folds: Floats

    def compute_fractions(self, points: Floats, edge_width_mm: float = 1.0) -> Floats:
        """Return the fractions of `TISSUES`, [tissue, ...], at `points`, [..., 3].

        The first three make up the brain. `edge_width_mm` is the size of the voxel at each point.
        """

        def compute_fraction(depth_mm: Floats) -> Floats:
            return 0.5 + 0.5 * np.tanh(2 * depth_mm / float(edge_width_mm))

        points = np.asarray(points, np.float32)
        mirrored = np.concatenate([np.abs(points[..., :1]), points[..., 1:]], axis=-1)
        depth = np.maximum.reduce(
            [
                _compute_depth(points, (0, 0, 12), (66, 84, 52)),
                _compute_depth(mirrored, (38, 2, -18), (24, 42, 22)),
                _compute_depth(points, (0, -44, -34), (46, 30, 24)),
                _compute_depth(points, (0, -16, -42), (13, 13, 36)),
            ]
        )
        face = _compute_depth(points, (0, 44, -48), (50, 52, 46))
        neck = _compute_depth(points, (0, -18, -90), (50, 52, 90))
        head = compute_fraction(np.maximum.reduce([depth + 12, face, neck]))
        ventricles = compute_fraction(_compute_depth(mirrored, (12, -4, 14), (7, 30, 11)))
        # Sulci follow the zeros of a smooth field, which rises by about 0.15 per mm.
        sulcus = np.abs(_sum_waves(self.folds, points)) / 0.15 + np.logaddexp(0, depth - 18)
        brain, inside_scalp = compute_fraction(depth), compute_fraction(depth + 6)
        tissue = compute_fraction(depth - 2) * compute_fraction(sulcus - 0.5) * (1 - ventricles)
        white = tissue * compute_fraction(depth - 6) * compute_fraction(sulcus - 3.5)
        muscle = np.minimum(compute_fraction(np.maximum(face, neck) - 6), 1 - inside_scalp)
        scalp = np.maximum(head - inside_scalp - muscle, 0)
        return np.array(
            [brain - tissue, tissue - white, white, inside_scalp - brain, scalp, muscle]
        )

    def render_image(
        self,
        rng: np.random.Generator,
        grid: Grid,
        contrast: str = "T1",
        transform: Transform | None = None,
        *,
        noise_sd: float = 20.0,
        bias_sd: float = 0.0,
        brain_only: bool = False,
    ) -> Floats:
        """Return a float32 image on `grid`, with Rician noise.

        `contrast` is a key of `INTENSITIES`. `transform` maps the world coordinates of `grid` to
        the head's, and `bias_sd` is the SD of a smooth log gain.
        """
        points = grid.get_voxel_centres()
        fractions = self.compute_fractions(
            transform.map_points(points) if transform else points, grid.voxel_volume ** (1 / 3)
        )
        count = 3 if brain_only else len(TISSUES)
        signal = np.tensordot(INTENSITIES[contrast][:count], fractions[:count], 1)
        signal *= np.exp(bias_sd * _sum_waves(_draw_waves(rng, 6, _BIAS_WAVELENGTH_MM), points))
        real, imaginary = noise_sd * rng.standard_normal((2, *grid.shape), np.float32)
        image = np.hypot(signal + real, imaginary).astype(np.float32)
        return image * (fractions[:3].sum(axis=0) > 0.02) if brain_only else image


def simulate_head(rng: np.random.Generator) -> SimulatedHead:
    """Draw a head with its own cortical folds."""
    return SimulatedHead(_draw_waves(rng, 16, _FOLD_WAVELENGTH_MM))
