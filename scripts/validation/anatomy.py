"""Rows for the commands that segment structural images."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from bayesimg.analyses.brainmask import extract_brain
from bayesimg.analyses.segment import segment
from bayesimg.analyses.shape import Subject, fit_shape, train_shape
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.phantom import draw_smooth_field
from bayesimg.simulation.shapes import simulate_structure
from bayesimg.simulation.structural import simulate_structural_scan
from bayesimg.simulation.template_head import simulate_template_head
from bayesimg.workflows.brainmask.template import read_brain_template
from validation.artefacts import add_rician_noise, draw_white_noise, smooth_in_space
from validation.scores import Row, compute_bias

_SIZE = 1.5
_AFFINE = np.diag([_SIZE, _SIZE, _SIZE, 1.0])


def validate_brainmask(rng: Generator) -> Iterator[Row]:
    """Extract a deformed template. Coverage is of the true brain by the mask.

    A false positive is a voxel within the surface's uncertainty whose more probable side is wrong.
    """
    template = read_brain_template()
    for name, (voxel_size, noise_sd) in {
        "deformed template, 2 mm": (2.0, 6.0),
        "noise of 12%": (2.0, 27.0),
        "3.5 mm voxels": (3.5, 6.0),
    }.items():
        head = simulate_template_head(rng, template, voxel_size, noise_sd)
        result = extract_brain(head.image, head.grid, template)
        truth, probability = head.brain_fraction > 0.5, result.probability
        is_wrong = (probability > 0.5) != truth
        is_uncertain = is_wrong | ((probability > 0) & (probability < 1))
        claimed = np.minimum(probability, 1 - probability)[is_uncertain].mean()
        bias = compute_bias(probability.sum(), truth.sum())
        coverage, false = result.mask[truth].mean(), is_wrong[is_uncertain].mean()
        yield Row("boundary voxels, volume", name, coverage, bias, false, claimed)


def validate_segment(rng: Generator) -> Iterator[Row]:
    """Segment a T1 image. A false positive is a voxel whose most probable tissue is wrong."""
    scan = simulate_structural_scan(rng, _SIZE, 0.0)
    clean, mask = scan.images["T1"], scan.head.mask
    texture = 1 + 0.05 * draw_smooth_field(rng, mask.shape, 3 / _SIZE)
    for name, image in {
        "model, noise of 4%": add_rician_noise(rng, clean, 40),
        "model, noise of 9%": add_rician_noise(rng, clean, 90),
        "smooth noise of 4%": clean
        + 40 * smooth_in_space(draw_white_noise(rng, (1, *mask.shape)))[0],
        "texture of 5%": add_rician_noise(rng, clean * texture, 40),
        "blur of 2 mm FWHM": add_rician_noise(
            rng, ndimage.gaussian_filter(clean, 0.85 / _SIZE), 40
        ),
    }.items():
        result = segment([image * mask], _AFFINE, jobs=1)
        truth = np.array([result.voxels.gather(tissue) for tissue in scan.fractions])
        chances = result.probabilities
        false = np.mean(chances.argmax(axis=0) != truth.argmax(axis=0))
        bias = compute_bias(result.fractions[1].sum(), truth[1].sum())
        yield Row("labels, grey volume", name, None, bias, false, 1 - chances.max(axis=0).mean())


def validate_shape(rng: Generator) -> Iterator[Row]:
    """Train on 25 structures, and fit 30 new ones a row."""
    subjects = [Subject.of(*simulate_structure(rng, _SIZE, 60.0), _AFFINE) for _ in range(25)]
    model = train_shape(subjects, Runner(1))
    for name, (noise, scale) in {
        "as in training": (60.0, 1.0),
        "twice the noise": (120.0, 1.0),
        "27% smaller": (60.0, 0.9),
    }.items():
        pairs = [simulate_structure(rng, _SIZE, noise, scale) for _ in range(30)]
        truth = np.array([label.sum() * _SIZE**3 for _, label in pairs])
        fits = [fit_shape(model, image, _AFFINE) for image, _ in pairs]
        low, high = np.transpose([one.volume_interval for one in fits])
        bias = compute_bias([one.volume for one in fits], truth)
        yield Row("volume", name, np.mean((low <= truth) & (truth <= high)), bias)
