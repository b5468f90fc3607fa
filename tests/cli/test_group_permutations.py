"""`group --permutations` from a table: paired designs, blocks, TFCE and two-sided tests."""

from pathlib import Path

import numpy as np
import pytest
from helpers import load_image, save_image


@pytest.mark.parametrize("blocks", ["", "--blocks=subject"])
def test_paired_table_matches_permute_on_the_differences(shell, rng, blocks):
    before = rng.normal(0, 9, (7, 6, 5, 4))
    after = before + rng.normal(size=before.shape)
    after[:, :3] -= 2
    lines = ["subject\tvisit\tcope"]
    for visit, maps in (("before", before), ("after", after)):
        for k, values in enumerate(maps):
            save_image(f"{visit}{k}", values)
            lines.append(f"sub-{k}\t{visit}\t{visit}{k}")
    Path("table.tsv").write_text("\n".join(lines) + "\n")
    save_image("differences", np.moveaxis(after - before, 0, -1))
    shell.assert_succeeds(
        "bayesimg-group --table=table.tsv --covariates=visit,subject --contrast='after - before' "
        f"--permutations={128 if blocks else 2000} --tfce --two-sided {blocks} --ld=group"
    )
    shell.assert_succeeds("bayesimg-permute -i differences -o a -1 -x --two-sided")
    actual, expected = load_image("group/vox_corrp_tstat1"), load_image("a_vox_corrp_tstat1")
    np.testing.assert_allclose(actual, expected, atol=1e-6 if blocks else 0.04)
    is_significant = load_image("group/tfce_corrp_tstat1") > 0.95
    assert is_significant[:3].mean() > 0.9 and is_significant[3:].mean() < 0.1
