"""Model order estimation and probabilistic ICA of functional runs."""

from bayesimg.analyses.ica.components import IndependentComponents, Settings
from bayesimg.analyses.ica.dual_regression import fit_dual_regression
from bayesimg.analyses.ica.joint import JointFit, fit_joint
from bayesimg.analyses.ica.pipeline import decompose, estimate_order
from bayesimg.analyses.ica.thresholding import threshold_maps

__all__ = [
    "IndependentComponents",
    "JointFit",
    "Settings",
    "decompose",
    "estimate_order",
    "fit_dual_regression",
    "fit_joint",
    "threshold_maps",
]
