"""Voxelwise estimation of the haemodynamic response function."""
