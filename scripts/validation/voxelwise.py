"""Rows for the nonlinear voxelwise models."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from bayesimg.analyses import asl
from bayesimg.analyses.asl.constants import EFFICIENCY
from bayesimg.analyses.asl.kinetic_model import get_default_arrival_prior
from bayesimg.analyses.dualecho import fit_echoes
from bayesimg.analyses.fit import fit
from bayesimg.arrays import Floats, Integers
from bayesimg.models.aslrest import AslComponents, AslPhysiology, build_aslrest_model
from bayesimg.models.exponentials import build_exponential_model
from bayesimg.simulation import dualecho as echoes
from bayesimg.simulation.asl import SimulatedAslScan, simulate_asl_scan
from validation.artefacts import (
    add_rician_noise,
    draw_long_memory_noise,
    draw_short_memory_noise,
    draw_spike_noise,
    draw_white_noise,
    smooth_in_space,
)
from validation.scores import Z_AT_ONE_PERCENT, Row, compute_coverage_and_bias


def _validate_decay(rng: Generator) -> Iterator[Row]:
    """Fit a decay of 30 volumes that starts at an SNR of 20."""
    times, rate = np.linspace(0, 3, 30), rng.uniform(0.7, 1.4, 4000)
    clean = 20 * np.exp(-np.outer(times, rate))
    for name, series in {
        "model": clean + draw_white_noise(rng, clean.shape),
        "spikes": clean + draw_spike_noise(rng, clean.shape),
        "short memory": clean + draw_short_memory_noise(rng, clean.shape),
        "Rician floor": add_rician_noise(rng, clean, 1),
    }.items():
        result = fit(series.T, build_exponential_model(times), jobs=1)
        yield Row(
            "`exp`: rate",
            name,
            *compute_coverage_and_bias(result.mean("r1"), result.sd("r1"), rate),
        )


def _validate_dual_echo(rng: Generator) -> Iterator[Row]:
    """Fit blocks of dual-echo ASL, in which a quarter of the voxels respond."""
    active = np.arange(4000) < 1000
    clean, truth = echoes.simulate_dual_echo(rng, 1.0 * active, 0.0)
    for name, noise in {
        "model": draw_short_memory_noise,
        "spikes": draw_spike_noise,
        "long memory": draw_long_memory_noise,
    }.items():
        series = clean + 2 * noise(rng, (echoes.VOLUME_COUNT, 2, len(active))).swapaxes(0, 1)
        result = fit_echoes(series[0].T, series[1].T, echoes.EXPERIMENT, jobs=1)
        mean, sd = result.mean("dr2star1"), result.sd("dr2star1")
        scores = compute_coverage_and_bias(mean[active], sd[active], truth["dr2star1"][active])
        false = np.mean((mean < -Z_AT_ONE_PERCENT * sd)[~active])
        yield Row("`dualecho`: change in R2*", name, *scores, false, 0.01)


def _validate_aslrest(rng: Generator) -> Iterator[Row]:
    """Fit the six-delay pCASL of `asl_rows` voxel by voxel, with arrival centred on 1.3 s."""
    scan = simulate_asl_scan(rng, 5.0, 0.0)
    grey, clean = scan.head.grey > 0.8, scan.acquisition.subtract_pairs(scan.series.T)
    model = build_aslrest_model(
        scan.acquisition.build_timing(), AslPhysiology(1.3), AslComponents()
    )
    for name, sd in {"model": 2, "a third of the SNR": 6}.items():
        result = fit(
            (clean + sd * 2**0.5 * draw_white_noise(rng, clean.shape)).T, model, mask=grey, jobs=1
        )
        scores = compute_coverage_and_bias(
            result.mean("ftiss")[grey], result.sd("ftiss")[grey], scan.flow[grey]
        )
        yield Row("`aslrest`: flow in grey matter", name, *scores)


def validate_fit(rng: Generator) -> Iterator[Row]:
    """Fit three of the built-in models."""
    for rows in (_validate_decay, _validate_aslrest, _validate_dual_echo):
        yield from rows(rng)


def _fit_textured_scan(
    rng: Generator, *, has_tissue_maps: bool = False, pvcorr: bool = False, last_delay: float = 2.0
) -> tuple[SimulatedAslScan, asl.Perfusion]:
    """Fit a scan whose perfusion varies by 20% within each tissue."""
    scan = simulate_asl_scan(
        rng,
        5.0,
        2.0 if pvcorr else 4.0,
        texture_sd=0.2,
        last_delay=last_delay,
        white_kinetics=pvcorr,
    )
    fractions = (scan.head.grey, scan.head.white) if has_tissue_maps or pvcorr else None
    return scan, asl.perfusion(
        scan.series,
        scan.acquisition,
        asl.Calibration(scan.m0, EFFICIENCY["PCASL"], scan.m0_repetition_time),
        asl.Settings(fractions=fractions, correct_partial_volume=pvcorr),
        mask=scan.head.mask,
        spacing=(5.0, 5.0, 5.0),
        jobs=1,
    )


def _validate_textured_flow(rng: Generator) -> Iterator[Row]:
    """Score a truth without plateaus, at half the SNR, over the whole brain."""
    for name, has_maps in {"half the SNR": False, "the same, with tissue maps": True}.items():
        scan, result = _fit_textured_scan(rng, has_tissue_maps=has_maps)
        mean, variance, truth = (x[scan.head.mask] for x in (*result.calibrated(), scan.perfusion))
        yield Row("textured flow", name, *compute_coverage_and_bias(mean, np.sqrt(variance), truth))


def _validate_partial_volume(rng: Generator) -> Iterator[Row]:
    """Score each tissue's own perfusion where its fraction is over a half."""
    fits = {
        "textured flow": _fit_textured_scan(rng, pvcorr=True),
        "the same, last delay 1.5 s": _fit_textured_scan(rng, pvcorr=True, last_delay=1.5),
    }
    for index, (tissue, parameter) in enumerate({"grey": "ftiss", "white": "fwm"}.items()):
        for name, (scan, result) in fits.items():
            region = scan.head.mask & (getattr(scan.head, tissue) > 0.5)
            mean, variance = result.calibrated(parameter, corrected=True)
            scores = compute_coverage_and_bias(
                mean[region], np.sqrt(variance[region]), scan.tissue_perfusion[index][region]
            )
            yield Row(f"`--pvcorr`: flow of {tissue} matter", name, *scores)


def validate_asl(rng: Generator) -> Iterator[Row]:
    """Fit six-delay pCASL at 5 mm, and score calibrated flow."""
    for rows in (_validate_uniform_flow, _validate_textured_flow, _validate_partial_volume):
        yield from rows(rng)


def _validate_uniform_flow(rng: Generator) -> Iterator[Row]:
    """Score nearly pure tissue, whose perfusion is uniform."""
    scan = simulate_asl_scan(rng, 5.0, 0.0)
    shape, times = scan.series.T.shape, np.asarray(scan.acquisition.times)
    calibration = asl.Calibration(scan.m0, EFFICIENCY["PCASL"], scan.m0_repetition_time)

    def flow(
        noise: Floats,
        volumes: Integers | slice = slice(None),
        t1: float = 1.3,
        fractions: tuple[Floats, Floats] | None = None,
    ) -> tuple[Floats, Floats]:
        kinds = np.array(scan.acquisition.kinds)[volumes].tolist()
        acquisition = replace(scan.acquisition, kinds=kinds, times=times[volumes])
        settings = asl.Settings(
            replace(get_default_arrival_prior(acquisition.build_timing()), t1=t1),
            fractions=fractions,
        )
        return asl.perfusion(
            *(scan.series[..., volumes] + 2 * noise.T, acquisition, calibration, settings),
            mask=scan.head.mask,
            spacing=(5.0, 5.0, 5.0),
            jobs=1,
        ).calibrated()

    def unguided(noise: Floats) -> tuple[Floats, Floats]:
        differences = scan.acquisition.subtract_pairs(scan.series.T + 2 * noise).T
        acquisition = replace(
            scan.acquisition, kinds=["deltam"] * len(noise[::2]), times=times[::2]
        )
        result = asl.perfusion(
            differences, acquisition, mask=scan.head.mask, spacing=(5.0, 5.0, 5.0), jobs=1
        ).fit
        units = scan.perfusion / np.maximum(scan.flow, 1e-9)
        return units * result.mean("ftiss"), (units * result.sd("ftiss")) ** 2

    weak, tissues = 3 * draw_white_noise(rng, shape), (scan.head.grey, scan.head.white)
    result = {
        "model": flow(draw_white_noise(rng, shape)),
        "a third of the SNR": flow(weak),
        "the same, with tissue maps": flow(weak, fractions=tissues),
        "the same, from differences alone": unguided(weak),
        "spikes": flow(draw_spike_noise(rng, shape)),
        "smooth, long memory": flow(smooth_in_space(draw_long_memory_noise(rng, shape))),
        "T1 of 1.3 s taken as 1.15": flow(draw_white_noise(rng, shape), t1=1.15),
        "one delay, of 2 s": flow(
            draw_white_noise(rng, shape), np.tile(np.flatnonzero(times == 3.8), 6)
        ),
    }
    for tissue, pure in {"grey": scan.head.grey > 0.8, "white": scan.head.white > 0.9}.items():
        for name, (mean, variance) in result.items():
            scores = compute_coverage_and_bias(
                mean[pure], np.sqrt(variance[pure]), scan.perfusion[pure]
            )
            yield Row(f"flow in {tissue} matter", name, *scores)
