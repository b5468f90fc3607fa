"""Default values of the physical constants of ASL."""

from dataclasses import dataclass

# Alsop et al. 2015 give these efficiencies for PCASL and PASL, and Wang et al. 2005 for CASL.
EFFICIENCY = {"PCASL": 0.85, "CASL": 0.68, "PASL": 0.98}
# The fraction of the label that remains after each inversion pulse of background suppression.
SUPPRESSION_PULSE_EFFICIENCY = 0.95
PARTITION = 0.9


@dataclass(frozen=True)
class T1Values:
    """T1 in seconds. Blood at 1.5 T and 3 T is the consensus; the rest are typical values."""

    blood: float
    grey: float
    white: float


T1_BY_FIELD_STRENGTH = {
    1.5: T1Values(1.35, 1.1, 0.8),
    3.0: T1Values(1.65, 1.3, 1.1),
    7.0: T1Values(2.1, 1.9, 1.3),
}


def find_nominal_field(tesla: float) -> float | None:
    """Return the key of `T1_BY_FIELD_STRENGTH` within 10% of a field strength, if there is one."""
    return next((field for field in T1_BY_FIELD_STRENGTH if abs(tesla / field - 1) < 0.1), None)


@dataclass(frozen=True)
class ReferenceTissue:
    """A reference tissue at 3 T. T1 is in seconds, and T2 and T2* are in milliseconds."""

    t1: float
    t2: float
    t2_star: float
    partition: float


REFERENCE_TISSUES = {
    "csf": ReferenceTissue(4.3, 750.0, 400.0, 1.15),
    "gm": ReferenceTissue(1.3, 100.0, 60.0, 0.98),
    "wm": ReferenceTissue(1.0, 50.0, 50.0, 0.82),
}
BLOOD_T2, BLOOD_T2_STAR = 150.0, 50.0
