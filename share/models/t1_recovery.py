"""T1 from inversion recovery, on signed (phase-corrected) images.

bayesimg-fit --data=ir --output=out --loadmodels=t1_recovery.py --ti=0.1,0.4,0.8,1.5,3
"""

from math import exp

from bayesimg.models import Parameter, amplitude

PARAMETERS = [
    amplitude("m0"),
    Parameter("t1", mean=1.2, sd=0.7, units="s", transform="log"),
]


def signal(ti, m0, t1, efficiency=1.0):
    """Return the signal at one inversion time."""
    return m0 * (1 - 2 * efficiency * exp(-ti / t1))
