"""Any voxelwise model by any inference method."""
