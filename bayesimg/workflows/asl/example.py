"""Simulated input for `run_asl`, and its warm-up."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.geometry.resampling import compile_kernels
from bayesimg.io.image_output import ImageFormat
from bayesimg.io.output_collection import OutputCollection
from bayesimg.parallel.runner import Runner
from bayesimg.workflows.fit import example as fit_example
from bayesimg.workflows.simulation_arguments import SimulationArguments

_SUBJECT = "sub-01/perf/sub-01"


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add a BIDS scan, and return the arguments that analyse it."""
    scan, grid = fit_example.add_asl_truth(outputs, options)
    series_name = ImageFormat.from_environment().list_file_names(f"{_SUBJECT}_asl")[0]
    acquisition = scan.acquisition
    sidecars = {
        "dataset_description": {"Name": "Simulated pCASL", "BIDSVersion": "1.10.0"},
        f"{_SUBJECT}_m0scan": {
            "RepetitionTimePreparation": scan.m0_repetition_time,
            "IntendedFor": f"bids::{series_name}",
        },
        f"{_SUBJECT}_asl": {
            "ArterialSpinLabelingType": "PCASL",
            "MagneticFieldStrength": 3,
            "MRAcquisitionType": "2D",
            "LabelingDuration": acquisition.bolus,
            "PostLabelingDelay": np.subtract(acquisition.times, acquisition.bolus)
            .round(6)
            .tolist(),
            "SliceTiming": np.ravel(acquisition.slice_times).tolist(),
            "BackgroundSuppression": False,
            "M0Type": "Separate",
            "TotalAcquiredPairs": len(acquisition.kinds) // 2,
        },
    }
    for name, content in sidecars.items():
        outputs.add_text(f"{name}.json", json.dumps(content, indent=1) + "\n")
    outputs.add_text(
        f"{_SUBJECT}_aslcontext.tsv", "\n".join(["volume_type", *acquisition.kinds, ""])
    )
    outputs.add_image(f"{_SUBJECT}_asl", scan.series, grid)
    outputs.add_image(f"{_SUBJECT}_m0scan", scan.m0, grid)
    outputs.add_image("truth/perfusion", scan.perfusion, grid)
    for suffix, image in zip(("gm", "wm"), scan.tissue_perfusion, strict=True):
        outputs.add_image(f"truth/perfusion_{suffix}", image, grid)
    outputs.add_image("truth/grey", scan.head.grey, grid)
    outputs.add_image("truth/white", scan.head.white, grid)
    return {"series": directory / f"{_SUBJECT}_asl", "output_directory": "out"}


def warm_up(runner: Runner) -> None:
    """Compile the kernels of `run_fit` and of linear resampling."""
    fit_example.warm_up(runner)
    compile_kernels("linear")
