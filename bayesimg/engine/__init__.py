"""Inference for any voxelwise model. It knows no anatomy."""
