"""Whole studies: a graph of workflows, cached by the checksums of their inputs."""
