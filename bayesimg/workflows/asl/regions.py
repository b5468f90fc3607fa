"""The regional table of an ASL fit, from its maps in native space."""

from dataclasses import replace
from typing import Any

import numpy as np

from bayesimg.analyses.asl.pipeline import Perfusion
from bayesimg.analyses.asl.plausibility import find_estimated_voxels
from bayesimg.analyses.regions.means import RegionalMeans, compute_regional_means
from bayesimg.analyses.regions.parcellation import Parcellation
from bayesimg.errors import InputError
from bayesimg.geometry.transforms import Transform
from bayesimg.io.atlas import PACKAGED_ATLAS_NAME, is_packaged_atlas, open_atlas
from bayesimg.io.error_components import MIN_COMPONENT_DOF
from bayesimg.io.images import Image
from bayesimg.io.output_collection import OutputCollection
from bayesimg.io.tables import format_table
from bayesimg.io.template import open_template
from bayesimg.logs import get_logger
from bayesimg.report.contents import ReportTable
from bayesimg.stats.error_components import estimate_component_dof
from bayesimg.workflows.asl.arguments import AslArguments
from bayesimg.workflows.asl.outputs import NATIVE_SPACE, generate_map_errors
from bayesimg.workflows.asl.structural import StructuralImage

log = get_logger(__name__)

_LABEL = "`region_analysis_atlas`"
_MAX_REPORT_ROWS = 400


class RegionAnalysis:
    """The atlas of `region_analysis`, which is read and checked before any work."""

    def __init__(self, arguments: AslArguments, structural: StructuralImage, series: Image) -> None:
        source = arguments.region_analysis_atlas
        source = PACKAGED_ATLAS_NAME if source is None else source
        names_path, self._grid = arguments.region_analysis_atlas_labels, series.grid
        self._atlas, self._names = open_atlas(source, _LABEL, series, names_path)
        self._labels = self._atlas.read_labels()
        if not np.any(self._labels > 0):
            raise InputError(f"{self._atlas.label} is empty: no label is above 0")
        template, standard = open_template("T1_brain_2mm").grid, structural.standard_grid
        is_concentric = np.abs(template.centre - standard.centre).max() < max(standard.spacing) / 2
        if is_packaged_atlas(source) and not is_concentric:
            log.warning(
                "the packaged atlas is for our ICBM152 2009 template, but standard space has "
                "another grid, %s: regions may be displaced; pass %s",
                standard,
                _LABEL,
            )

    def _compute_means(
        self, outputs: OutputCollection, result: Perfusion, regions: Parcellation
    ) -> dict[str, RegionalMeans]:
        """Average each calibrated or absolute map, by its name within native space."""
        errors = {name: components for name, _, components in generate_map_errors(result)}
        suffix, means = "_calib" * (result.blood_m0 is not None), {}
        maps = [("perfusion", suffix, result.fit, ""), ("arrival", "", result.fit, "")]
        if fit := result.corrected:
            maps += [("pvcorr/perfusion", suffix, fit, "pvgm")]
            maps += [("pvcorr/perfusion_wm", suffix, fit, "pvwm")]
        for stem, ending, fit, tissue in maps:
            if NATIVE_SPACE + (name := stem + ending) not in outputs.images:
                continue
            mask = find_estimated_voxels(fit)
            voxels = self._grid.create_domain(mask)
            values, variances = (
                voxels.gather(*outputs.images[NATIVE_SPACE + each].generate_volumes())
                for each in (name, f"{stem}_var{ending}")
            )
            uncertainty: dict[str, Any] = {"sds": np.sqrt(variances)}
            if name in errors:
                components = np.nan_to_num(errors[name][:, fit.voxels.gather(mask)])
                if (dof := estimate_component_dof(components)) >= MIN_COMPONENT_DOF:
                    uncertainty = {"components": components, "dof": dof}
            means[name] = compute_regional_means(regions, mask, values, **uncertainty)
            if tissue:
                # The perfusion of one tissue is undetermined where that tissue is absent.
                fractions = np.ravel(fit.model[tissue].mean, order="F")
                weighted = replace(regions, weights=regions.weights.multiply(fractions).tocsr())
                tissue_means = compute_regional_means(weighted, mask, values, **uncertainty)
                means[name] = replace(tissue_means, coverage=means[name].coverage)
        return means

    def add_table(
        self, outputs: OutputCollection, result: Perfusion, transform: Transform
    ) -> ReportTable:
        """Add the table. `transform` maps standard world coordinates to the series'."""
        regions = Parcellation.from_labels(self._labels, self._atlas.grid, self._grid, transform)
        indices = regions.labels.tolist()
        names = [self._names.get(index, str(index)) for index in indices]
        if not regions.select_weights(find_estimated_voxels(result.fit)).sum() > 0:
            raise InputError(
                f"{self._atlas.label}: expected labels in standard space, found none in the mask"
            )
        columns: dict[str, list[Any]] = {}
        for name, means in self._compute_means(outputs, result, regions).items():
            rows = {"map": [name] * len(names), "index": indices, "name": names}
            for key, values in (rows | {k: x.tolist() for k, x in vars(means).items()}).items():
                columns.setdefault(key, []).extend(values)
        outputs.add_text(f"{NATIVE_SPACE}region_analysis.tsv", format_table(columns))
        title = f"Regional means (up to {_MAX_REPORT_ROWS} rows)"
        return ReportTable.from_columns(title, columns, _MAX_REPORT_ROWS)
