"""Track one block of seeds. A streamline depends only on the job and on its ID.

The ID is its seed's index times `nsamples`, plus its index among that seed's streamlines.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy
from nibabel.affines import apply_affine

from bayesimg.analyses.track.connectome import EdgeCounter
from bayesimg.analyses.track.counting import SparseSum, add_visits, get_sparse_entries
from bayesimg.analyses.track.field import FOLLOWED, MARGIN, REVERSED
from bayesimg.analyses.track.job import TrackingJob
from bayesimg.analyses.track.lanes import trace_streamlines
from bayesimg.analyses.track.layout import (
    IDLE,
    LANE_COUNT,
    LANE_STATE,
    LOOP_GRID,
    StreamlineBatch,
    StreamlineStarts,
    TracingWorkspace,
)
from bayesimg.arrays import Arrays, Floats, Integers, Mask
from bayesimg.numerics.compiler import allocate_aligned
from bayesimg.numerics.random_streams import draw_voxel_uniforms, seed_voxel_states

_STARTS_PER_CHUNK = 2**16
_BATCH_LINES, _BATCH_VISITS = 2**13, 2**18
_NO_PATHS = np.zeros((0, 0, 0, 0), np.float32)
_NOT_REACHED = np.iinfo(np.int32).max


def _draw_starts(job: TrackingJob, streamline_ids: Integers, paths: Floats) -> StreamlineStarts:
    """Draw each streamline's starting point and fibre. `streamline_ids` must be ascending."""
    settings, field = job.settings, job.field
    seeds = streamline_ids // settings.nsamples
    centres = job.seed_points[seeds[0] : seeds[-1] + 1]
    uniforms = draw_voxel_uniforms(settings.rseed + 1, streamline_ids, 9 if settings.sampvox else 6)
    if settings.sampvox:
        radius, height, azimuth = np.cbrt(uniforms[6]), 2 * uniforms[7] - 1, 2 * np.pi * uniforms[8]
        ring_radius = np.sqrt(1 - height**2)
        ball_points = radius * np.array(
            [ring_radius * np.cos(azimuth), ring_radius * np.sin(azimuth), height]
        )
        offsets = ball_points.T * (settings.sampvox / job.space.fsl_spacing)
        points = job.to_diffusion.map_points(centres.take(seeds - seeds[0], axis=0) + offsets)
    else:
        points = job.to_diffusion.map_points(centres).take(seeds - seeds[0], axis=0)
    rows = field.lookup_rows(points + (uniforms[:3].T - 0.5))
    outside = np.flatnonzero(rows == 0)
    rows[outside] = field.lookup_rows(points[outside])
    draws = (uniforms[3] * field.packed_fibres.shape[1]).astype(np.intp)
    if settings.randfib:
        packed = field.packed_fibres[rows, draws]
        weights = (packed != 0) if settings.randfib == 3 else (packed & FOLLOWED)
        fractions = field.fractions[rows, draws] if settings.randfib == 2 else 1
        cumulative_weights = np.cumsum(weights * fractions, axis=1)
        fibres = np.argmax(
            cumulative_weights > uniforms[4, :, None] * cumulative_weights[:, -1:], axis=1
        )
    else:
        # A sample that lacks the fibre has no direction for it.
        fibres = (settings.fibst - 1) * (field.packed_fibres[rows, draws, settings.fibst - 1] != 0)
    first_fibres = field.packed_fibres[rows, draws, fibres]
    first_fibres[(uniforms[5] < 0.5) & (first_fibres != 0)] |= REVERSED
    states = seed_voxel_states(settings.rseed, streamline_ids, 1)[0]
    return StreamlineStarts(
        (points + MARGIN[0]).astype(np.float32, "C"), first_fibres, states, paths
    )


def _generate_batches(
    job: TrackingJob, streamline_ids: Integers, paths: Floats = _NO_PATHS
) -> Iterator[StreamlineBatch]:
    """Yield the streamlines that meet the conditions. Each batch overwrites the previous one."""
    inputs, starts = job.build_kernel_inputs(), _draw_starts(job, streamline_ids, paths)
    lanes, max_points = allocate_aligned((1,), LANE_STATE), inputs.max_points
    lanes["line"], cell_count = IDLE, int(inputs.shapes[LOOP_GRID].prod()) + 1
    workspace = TracingWorkspace(
        lanes,
        cell_count,
        np.zeros(1, np.int64),
        np.empty((LANE_COUNT, 2 * max_points, 3), np.int32),
        np.empty((LANE_COUNT, max_points, 2), np.int32),
        np.zeros((LANE_COUNT, cell_count), np.int32),
    )
    batch = StreamlineBatch(
        np.empty(_BATCH_LINES, np.int32),
        np.empty((_BATCH_LINES, 2, 2), np.int32),
        np.empty((_BATCH_LINES, 2), np.int32),
        np.empty((_BATCH_VISITS + LANE_COUNT * 2 * max_points, 3), np.int32),
    )
    while line_count := trace_streamlines(inputs, starts, workspace, batch):
        lines = batch.lines[:line_count]
        spans = batch.spans[:line_count]
        lengths = batch.lengths[:line_count]
        seeds = streamline_ids[lines] // job.settings.nsamples
        visits = batch.visits[: spans[-1, 1, 1]]
        lengths *= _apply_conditions(job, seeds, spans, visits)
        np.copyto(spans[..., 1], spans[..., 0], where=lengths == 0)
        if len(retained := np.flatnonzero(lengths[:, 0] | lengths[:, 1])):
            spans, lengths = spans.take(retained, axis=0), lengths.take(retained, axis=0)
            yield StreamlineBatch(lines[retained], spans, lengths, visits)


def _apply_conditions(job: TrackingJob, seeds: Integers, spans: Integers, visits: Integers) -> Mask:
    """Return which halves, [line, half], meet the waypoint and network conditions."""
    settings, halves = job.settings, spans.reshape(-1, 1, 2)
    accepted = np.ones((len(spans), 2), bool)
    if waypoints := job.regions.get("waypoints"):
        hits = waypoints.find_hits(halves, visits)
        steps = np.full((waypoints.count, len(halves)), _NOT_REACHED, np.int32)
        steps[hits.regions, hits.lines] = hits.steps
        is_hit = steps < _NOT_REACHED
        if settings.wayorder:
            ordered = ~np.any(
                is_hit & (steps < np.maximum.accumulate(steps * is_hit, axis=0)), axis=0
            )
            accepted, is_hit = ordered.reshape(-1, 2), is_hit & ordered
        is_hit = is_hit.reshape(waypoints.count, -1, 2)
        is_hit = is_hit if settings.onewaycondition else is_hit | is_hit[..., ::-1]
        accepted &= is_hit.all(axis=0) if settings.waycond == "AND" else is_hit.any(axis=0)
    if network := job.regions.get("network"):
        hits, reached = network.find_hits(halves, visits), np.zeros(len(halves), bool)
        lines = hits.lines
        reached[lines[hits.regions != job.seed_mask_indices[seeds][lines // 2]]] = True
        accepted &= reached.reshape(-1, 2)
    return accepted


def _extract_entries(job: TrackingJob, name: str, matrix: Any, first_row: int) -> Integers:
    """Return a matrix's entries, less the diagonal and symmetric duplicates of a square one."""
    entries = get_sparse_entries(matrix, first_row)
    if name == "matrix3" and "columns3" not in job.regions:
        return entries.compress(entries[0] < entries[1], axis=1)
    if name in ("matrix1", "network"):
        return entries.compress(entries[0] != entries[1], axis=1)
    return entries


def _count_pairs(
    job: TrackingJob, seeds: Integers, batch: StreamlineBatch
) -> Iterator[tuple[str, Integers]]:
    """Yield the entries that `batch` adds to each matrix of counts and of summed steps."""
    settings = job.settings
    steps = np.maximum(batch.lengths - 1, 0).sum(axis=1)
    for name in job.get_matrix_shapes():
        min_length = {"matrix1": settings.distthresh1, "matrix3": settings.distthresh3}.get(name, 0)
        if not len(selected := np.flatnonzero(steps >= settings.count_steps(min_length))):
            continue
        spans = batch.spans.take(selected, axis=0)
        hits = job.regions[name].find_hits(spans, batch.visits)
        if name == "matrix3":
            columns = job.regions.get("columns3")
            column_hits = columns.find_hits(spans, batch.visits) if columns else hits
            counts = hits.to_sparse().T.tocsr() @ column_hits.to_sparse()
            yield name, _extract_entries(job, name, counts, 0)
            if settings.lengths:
                step_sums = hits.sum_distances(column_hits)
                yield f"{name}_steps", _extract_entries(job, name, step_sums, 0)
            continue
        rows = job.seed_mask_indices[seeds[selected]] if name == "network" else seeds[selected]
        first_row, lines = int(rows.min()), np.arange(len(rows))
        indicator = scipy.sparse.csr_array((np.ones_like(lines), (rows - first_row, lines)))
        yield name, _extract_entries(job, name, indicator @ hits.to_sparse(), first_row)
        if settings.lengths:
            step_sums = indicator @ hits.to_sparse(abs(hits.steps))
            yield f"{name}_steps", _extract_entries(job, name, step_sums, first_row)


def create_matrix_sums(job: TrackingJob) -> dict[str, SparseSum]:
    """Return an empty accumulator for each requested matrix."""
    return {
        name + suffix: SparseSum(shape)
        for name, shape in job.get_matrix_shapes().items()
        for suffix in ("", "_steps")[: 1 + job.settings.lengths]
    }


def subsample_streamlines(job: TrackingJob, streamline_ids: Integers) -> Integers:
    """Select up to `max_streamlines` IDs by hash, so that the result is independent of blocks."""
    if len(streamline_ids) <= (max_count := job.settings.max_streamlines):
        return streamline_ids
    hashes = seed_voxel_states(job.settings.rseed + 2, streamline_ids, 1)[0]
    return streamline_ids[np.argpartition(hashes, max_count)[:max_count]]


def track_block(job: TrackingJob, seeds: range) -> Arrays:
    """Track from the job's `seeds`, and return the sums that `merge_blocks` combines.

    "visits" is [(voxel, streamlines, steps), entry], "kept" [(seed, streamlines), entry], and each
    matrix [(row, column, sum), entry], as is "edges" for a parcellation. "sample" holds the IDs of
    the streamlines to save.
    """
    per_seed, voxel_count = job.settings.nsamples, job.space.size
    totals, visited = np.zeros((voxel_count + 1, 3), np.int64), np.empty(voxel_count + 1, np.int32)
    retained_counts = np.zeros(len(seeds), np.int64)
    sums = create_matrix_sums(job)
    edge_counter = EdgeCounter(job.regions["parcellation"], seeds) if len(job.labels) else None
    visited_count = 0
    sample: Integers = np.zeros(0, np.int64)
    for first_id in range(seeds.start * per_seed, seeds.stop * per_seed, _STARTS_PER_CHUNK):
        streamline_ids = np.arange(
            first_id, min(first_id + _STARTS_PER_CHUNK, seeds.stop * per_seed)
        )
        retained_ids = [sample]
        for batch in _generate_batches(job, streamline_ids):
            retained_ids.append(lines := streamline_ids[batch.lines])
            visited_count = add_visits(
                lines, batch.spans, batch.visits, totals, visited, visited_count
            )
            retained_counts += np.bincount(lines // per_seed - seeds.start, minlength=len(seeds))
            if edge_counter:
                edge_counter.add_batch(lines // per_seed, batch)
            if sums:
                for name, entries in _count_pairs(job, lines // per_seed, batch):
                    sums[name].add(entries)
        if job.settings.max_streamlines:
            sample = subsample_streamlines(job, np.concatenate(retained_ids))
    voxels = visited[:visited_count][visited[:visited_count] < voxel_count]
    return {
        "visits": np.vstack([voxels, totals[voxels, 1:].T]),
        "kept": np.array([seeds, retained_counts]),
        "sample": sample,
        **({"edges": edge_counter.to_entries()} if edge_counter else {}),
        **{name: total.to_entries() for name, total in sums.items()},
    }


def retrace_streamlines(job: TrackingJob, streamline_ids: Integers) -> list[Floats]:
    """Return the points of retained streamlines, in the world coordinates of seed space."""
    points = np.empty((len(streamline_ids), 2, job.settings.nsteps // 2, 3), np.float32)
    lengths = np.zeros((len(streamline_ids), 2), int)
    for batch in _generate_batches(job, streamline_ids, points):
        lengths[batch.lines] = batch.lengths
    halves = [
        half
        for path, (forward_count, backward_count) in zip(points, lengths, strict=True)
        for half in (
            path[1, :backward_count][::-1],
            path[0, min(backward_count, 1) : forward_count],
        )
    ]
    world_points = apply_affine(
        job.space.radiological_affine, job.to_seeds.map_points(np.vstack(halves) - MARGIN[0])
    )
    boundaries = np.cumsum([len(half) for half in halves])[1:-1:2]
    return np.split(world_points.astype(np.float32), boundaries)
