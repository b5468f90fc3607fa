"""Crossing fibres from diffusion MRI."""
