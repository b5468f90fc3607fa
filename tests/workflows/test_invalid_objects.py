"""Python objects that no command line can pass are rejected by the argument's name."""

import nibabel as nib
import numpy as np
import pytest
from helpers import AFFINE

import bayesimg
from bayesimg.errors import InputError

ARRAY = np.random.default_rng(0).uniform(1, 2, (4, 4, 4))
FIRST, SECOND, FIRST_COPY = (nib.Nifti1Image(a, AFFINE) for a in (ARRAY, ARRAY**2, ARRAY.copy()))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("group", {"cope": {FIRST, SECOND}}, "`cope`: expected one item or a list, found set"),
        ("group", {"cope": [FIRST, SECOND], "varcope": [FIRST_COPY, SECOND]}, "same values"),
        ("ppm", {"mean": FIRST, "sd": FIRST_COPY}, "`sd` .* same values as `mean`"),
        ("ppm", {"mean": FIRST, "sd": SECOND, "dof": ARRAY}, "`dof`: .* found ndarray"),
        ("ppm", {"mean": FIRST, "sd": SECOND, "dof": True}, "`dof`: .* found True"),
        ("bms", {"evidence": ARRAY}, "`evidence`: .* found ndarray"),
        ("bms", {"evidence": {"a": None, "b": FIRST}}, "`evidence`: .* found NoneType"),
        ("bms", {"evidence": {"a": {FIRST, SECOND}, "b": FIRST}}, "`evidence`: .* found set"),
        ("bms", {"evidence": [FIRST, SECOND], "family": {"a": 3, "b": 4}}, "unknown model"),
    ],
)
def test_invalid_object_raises_input_error(name, values, message):
    with pytest.raises(InputError, match=message):
        getattr(bayesimg, f"run_{name}")(**values)
