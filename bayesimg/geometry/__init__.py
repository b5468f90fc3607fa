"""Grids, masks and transforms: where values lie."""
