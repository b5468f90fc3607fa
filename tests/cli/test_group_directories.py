"""`group` on output directories of `glm`, against SciPy."""

from pathlib import Path

import numpy as np
from helpers import load_image, save_image
from scipy import stats

from bayesimg.io.designs import format_vest

SUBJECTS = [f"sub-{k:02}" for k in range(1, 7)]


def fit_first_levels(shell, rng):
    """Fit six subjects, whose contrasts alternate in order and whose masks differ."""
    np.savetxt("design", rng.normal(size=(30, 2)))
    for k, subject in enumerate(SUBJECTS):
        save_image("bold", rng.normal(1000, 10, (12, 4, 3, 30)))
        mask = np.ones((12, 4, 3))
        mask[0, k % 4] = 0
        save_image("mask", mask)
        order = slice(None, None, (-1) ** k)
        Path("con").write_text(format_vest(np.eye(2)[order], "NumContrasts", ["a", "b"][order]))
        shell.assert_succeeds(
            f"bayesimg-glm --in=bold --mask=mask --pd=design --con=con --rn={subject}/glm"
        )
    return np.array([load_image(f"{name}/glm/pe2") for name in SUBJECTS])


def test_directories_are_joined_to_participants_by_label(shell, rng):
    effects = fit_first_levels(shell, rng)[:, 1:]
    rows = (f"{k}\t{'patient' if k < 4 else 'control'}\n" for k in (7, 2, 4, 6, 1, 3, 5))
    Path("participants.tsv").write_text("participant_id\tgroup\n" + "".join(rows))
    line = f"bayesimg-group {' '.join(f'{name}/glm' for name in SUBJECTS)} --runmode=ols"
    flags = "--table=participants.tsv --contrast='patient - control'"
    assert "1 participant(s)" in shell.assert_succeeds(f"{line} --effect=b {flags} --ld=groups")
    expected = stats.ttest_ind(effects[:3], effects[3:]).statistic
    np.testing.assert_allclose(load_image("groups/tstat1")[1:], expected, atol=1e-3)
    assert not load_image("groups/mask")[0].any()
    shell.assert_succeeds(f"{line} --effect=2 --ld=mean")
    np.testing.assert_allclose(load_image("mean/cope1")[1:], effects.mean(axis=0), atol=1e-4)

    shell.assert_fails(line, "--effect", "1 (a), 2 (b)")
    shell.assert_fails(f"{line} sub-01 --effect=b", "sub-01", "bayesimg-glm.json")
    shell.assert_fails(f"{line} sub-01/glm --effect=b", "twice")
    Path("participants.tsv").write_text("participant_id\tage\nsub-01\t30\n")
    shell.assert_fails(f"{line} --effect=b --table=participants.tsv", "a row for sub-02")
