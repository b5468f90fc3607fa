"""Place an atlas over an input, and reject one that does not lie over it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayesimg.analyses.regions.parcellation import Parcellation
from bayesimg.arrays import Mask
from bayesimg.errors import InputError
from bayesimg.geometry.fsl_chain import build_chain
from bayesimg.geometry.transforms import AffineTransform, Transform
from bayesimg.io.atlas import check_shared_space, is_packaged_atlas, open_parcellation
from bayesimg.io.images import Image
from bayesimg.io.template import open_template
from bayesimg.workflows.arguments import ImageSource
from bayesimg.workflows.regions.arguments import RegionsArguments
from bayesimg.workflows.transform_inputs import check_last_step, read_step

# The template's brain mask is filled, whereas a user's atlas may label only some of a map's tissue.
_MIN_BRAIN_CONTAINMENT, _MIN_LABEL_CONTAINMENT = 0.85, 0.5


def _build_transform(
    sources: Sequence[ImageSource], image: Image, atlas: Image, arguments: RegionsArguments
) -> Transform | None:
    """Return the mapping from the atlas's world coordinates to the image's; None for one grid."""
    grid = image.grid
    if sources:
        if grid.brain_models:
            raise InputError(f"`transform` applies to volumes, but {image.label} is surface data")
        steps = [read_step(source, "`transform`") for source in sources]
        check_last_step(steps, atlas.grid)
        return build_chain(steps, grid, atlas.grid)
    if grid.matches(atlas.grid):
        return None
    advice = "pass the `transform` from it to the atlas"
    check_shared_space(atlas, image, advice, usesqform=arguments.usesqform)
    return AffineTransform(np.eye(4))


@dataclass(frozen=True, eq=False)
class AlignedAtlas:
    """An atlas on an input's grid. `brain` is the template's, under the packaged atlas."""

    label: str
    regions: Parcellation
    names: list[str]
    brain: Parcellation | None

    @classmethod
    def from_arguments(
        cls, arguments: RegionsArguments, transforms: Sequence[ImageSource], image: Image
    ) -> AlignedAtlas:
        """Read the atlas, and map it through `transforms` onto the grid of `image`."""
        atlas, names = open_parcellation(
            arguments.atlas, "`atlas`", image, arguments.atlas_volume, arguments.label_names
        )
        transform = _build_transform(transforms, image, atlas, arguments)
        if not np.any((labels := atlas.read_labels()) > 0):
            raise InputError(f"{atlas.label} is empty: no label is above 0")
        regions, brain = Parcellation.from_labels(labels, atlas.grid, image.grid, transform), None
        if is_packaged_atlas(arguments.atlas):
            mask = open_template("brain_mask_2mm")
            identity = AffineTransform(np.eye(4))
            brain = Parcellation.from_labels(
                mask.read_mask().astype(int), mask.grid, image.grid, transform or identity
            )
        region_names = [names.get(label, str(label)) for label in regions.labels.tolist()]
        return cls(atlas.label, regions, region_names, brain)

    def check_overlap(self, mask: Mask, label: str) -> float:
        """Reject data within `mask` that the atlas does not lie over. Return their containment."""
        containment = (self.brain or self.regions).compute_containment(mask)
        minimum = _MIN_BRAIN_CONTAINMENT if self.brain else _MIN_LABEL_CONTAINMENT
        if containment < minimum:
            raise InputError(
                f"{self.label} does not lie over {label}: expected at least {minimum:.0%} of one "
                f"within the other, found {containment:.0%}; check that each `transform` leads "
                "from the input towards the atlas, in order"
            )
        return containment
