"""Tissue segmentation."""
