"""Dynamic causal models of fMRI: one fit, or a study of many."""

from bayesimg.analyses.dcm.fit import DcmFit, Session, Settings, fit_dcm
from bayesimg.analyses.dcm.peb import PebResult, estimate_peb
from bayesimg.analyses.dcm.specification import Specification, build_networks
from bayesimg.analyses.dcm.study import DcmStudy, fit_study
from bayesimg.models.network import Network, Stimulus

__all__ = [
    "DcmFit",
    "DcmStudy",
    "Network",
    "PebResult",
    "Session",
    "Settings",
    "Specification",
    "Stimulus",
    "build_networks",
    "estimate_peb",
    "fit_dcm",
    "fit_study",
]
