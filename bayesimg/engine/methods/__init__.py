"""Inference methods for any voxelwise model. `inference.fit_model` is the entry point."""
