"""Perfusion from arterial spin labelling."""
