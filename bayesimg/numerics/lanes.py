"""The loop over a tile's voxels, in code that a CPU and a GPU share."""

# `lane_range` is `range` on a CPU. On a GPU it yields only the thread's lane.
lane_range = range
