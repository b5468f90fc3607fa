"""Spatial mixture thresholding of a statistic map."""
