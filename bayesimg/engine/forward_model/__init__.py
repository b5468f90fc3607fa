"""The definition of a voxelwise model, and the evaluation of its signal."""
