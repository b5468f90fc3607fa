"""Intravoxel incoherent motion (Le Bihan et al. 1988), with b-values in s/mm².

Without several b-values from 10 to 200, f does not measure perfusion.

bayesimg-fit --data=dwi --output=out --loadmodels=ivim.py --bvals=dwi.bval --method=mcmc
"""

from math import exp

from bayesimg.models import Parameter, amplitude

PARAMETERS = [
    amplitude("s0"),
    Parameter("f", mean=0.08, sd=1.0, transform="logit"),
    # Disjoint ranges keep the compartments from exchanging roles.
    Parameter("d", mean=0.001, sd=1.0, units="mm²/s", bounds=(0.0, 0.004)),
    Parameter("d_star", mean=0.02, sd=1.0, units="mm²/s", bounds=(0.004, 0.2)),
]
DERIVED = {"flow": lambda f, d_star: f * d_star}


def signal(bvals, s0, f, d, d_star):
    """Return the sum of pseudo-diffusion in capillaries and diffusion in tissue."""
    return s0 * (f * exp(-bvals * d_star) + (1 - f) * exp(-bvals * d))
