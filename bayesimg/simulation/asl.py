"""A simulated ASL scan of the head phantom."""

from dataclasses import dataclass

import numpy as np

from bayesimg.analyses.asl.acquisition import Acquisition
from bayesimg.analyses.asl.constants import EFFICIENCY, PARTITION
from bayesimg.arrays import Floats
from bayesimg.engine.forward_model.noise import VoxelNoiseModel
from bayesimg.engine.forward_model.problem import (
    InferenceProblem,
    gather_inputs,
    gather_prior_means,
)
from bayesimg.geometry.voxels import Voxels
from bayesimg.models.aslrest import (
    AslComponents,
    AslPhysiology,
    build_aslrest_model,
    compute_slice_times,
)
from bayesimg.simulation.phantom import HeadPhantom, draw_smooth_field, simulate_head_phantom

# The M0 of each tissue, relative to the coil's gain.
_GREY_M0, _WHITE_M0 = 1.0, 0.85


@dataclass(frozen=True, eq=False)
class SimulatedAslScan:
    """A raw six-delay pCASL series and its ground truth."""

    head: HeadPhantom
    acquisition: Acquisition
    series: Floats
    m0: Floats
    m0_repetition_time: float
    tissue_perfusion: tuple[Floats, Floats]  # of grey and of white matter, in ml/100g/min
    perfusion: Floats  # of the voxel, as calibrated by its M0 and one partition coefficient
    flow: Floats  # perfusion in the units of the series
    arrival: Floats


def simulate_asl_scan(
    rng: np.random.Generator,
    voxel_size: float,
    noise_sd: float,
    repeat_count: int = 8,
    *,
    texture_sd: float = 0.0,
    last_delay: float = 2.0,
    white_kinetics: bool = False,
) -> SimulatedAslScan:
    """Simulate a 2D readout. `noise_sd` is per volume, where tissue M0 is about 1000.

    `texture_sd` is the SD of log perfusion within a tissue. With `white_kinetics`, white matter has
    its own T1 and arrives 0.3 s later; otherwise it has grey matter's kinetics.
    """
    phantom = simulate_head_phantom(rng, voxel_size)
    shape, bolus_duration, repetition_time = phantom.mask.shape, 1.8, 6.0
    times = np.tile(np.repeat(bolus_duration + np.linspace(0.25, last_delay, 6), 2), repeat_count)
    slice_times = compute_slice_times(shape[2], round(0.6 / shape[2], 4))
    acquisition = Acquisition(
        ["label", "control"] * (len(times) // 2), times, bolus_duration, True, slice_times
    )

    arrival = (
        np.clip(1.3 + 0.2 * draw_smooth_field(rng, shape, 20 / voxel_size), 0.6, 2.0) * phantom.mask
    )
    coil_gain = 1000 * (1 + 0.05 * draw_smooth_field(rng, shape, 40 / voxel_size)) * phantom.mask

    def simulate_image(csf: float, grey: float, white: float, texture: float) -> Floats:
        tissues = csf * phantom.csf + grey * phantom.grey + white * phantom.white
        return coil_gain * tissues * (1 + texture * draw_smooth_field(rng, shape, 3 / voxel_size))

    # M0 depends on water content, and the signal after background suppression on T1.
    m0, static = (
        simulate_image(1.05, _GREY_M0, _WHITE_M0, 0.03),
        simulate_image(0.1, 0.2, 0.25, 0.06),
    )
    variation = np.ones(shape)
    for scale_mm in (4, 12) if texture_sd else ():
        variation *= np.exp(
            texture_sd / 2**0.5 * draw_smooth_field(rng, shape, scale_mm / voxel_size)
        )
    tissue_perfusion = 60 * variation * phantom.mask, 20 * variation * phantom.mask
    # The label scales with blood's M0, which has no tissue contrast.
    signal_scale = EFFICIENCY["PCASL"] / PARTITION / 6000
    mean_tissue_m0 = coil_gain * (_GREY_M0 + _WHITE_M0) / 2
    grey_flow, white_flow = (
        signal_scale * mean_tissue_m0 * np.multiply(tissue_perfusion, [phantom.grey, phantom.white])
    )
    flow = grey_flow + white_flow
    model = build_aslrest_model(
        acquisition.build_timing(), AslPhysiology(), AslComponents(white=white_kinetics)
    )
    model = model.with_prior("ftiss", mean=grey_flow if white_kinetics else flow)
    model = model.with_prior("delttiss", mean=arrival)
    if white_kinetics:
        model = model.with_prior("fwm", mean=white_flow).with_prior("deltwm", mean=arrival + 0.3)
    voxels = Voxels(phantom.mask)
    problem = InferenceProblem.from_model(model, VoxelNoiseModel(), len(times) // 2, 1.0)
    difference = problem.predict_signal(
        gather_inputs(model, voxels), gather_prior_means(model.free_parameters, voxels)
    )

    series = rng.standard_normal((len(times), *shape[::-1]), dtype=np.float32).T
    series *= noise_sd
    series += static[..., None].astype(np.float32)
    series[..., ::2] -= voxels.scatter(difference.astype(np.float32))
    measured_m0 = m0 * -np.expm1(-repetition_time / 1.3) + rng.normal(0, noise_sd, shape)
    perfusion = np.divide(flow, signal_scale * m0, out=np.zeros(shape), where=phantom.mask)
    return SimulatedAslScan(
        phantom,
        acquisition,
        series,
        measured_m0,
        repetition_time,
        tissue_perfusion,
        perfusion,
        flow,
        arrival,
    )
