"""The mask of a command that was given none."""

import numpy as np

from bayesimg.analyses.masking import estimate_brain_mask, has_signal_outside
from bayesimg.analyses.segment.screening import detect_whole_head
from bayesimg.arrays import Floats, Mask
from bayesimg.geometry.grid import Grid
from bayesimg.logs import get_logger

log = get_logger(__name__)


def estimate_automatic_mask(image: Floats, grid: Grid) -> Mask:
    """Extract the brain from a head. A threshold suffices for a phantom or an extracted brain."""
    image = np.nan_to_num(image, posinf=0, neginf=0)
    mask = estimate_brain_mask(image, grid.spacing)
    if not (has_signal_outside(image, mask) or detect_whole_head(image, mask, grid.spacing)):
        log.info("the image shows no scalp, so the mask is a threshold")
        return mask
    from bayesimg.analyses.brainmask import BrainExtractionError, extract_brain
    from bayesimg.workflows.brainmask.template import read_brain_template

    try:
        extraction = extract_brain(image, grid, read_brain_template(), label="the automatic mask")
    except BrainExtractionError as error:
        log.warning("%s. A threshold is used instead: inspect it, or pass `mask`", error)
        return mask
    log.info("the mask is a brain extraction")
    # Tighter than `extraction.mask`, whose outermost voxels have too little signal to fit.
    return extraction.probability > 0.25
