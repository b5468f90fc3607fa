"""Forward models, each in one file with its signal function and parameter table.

The classes for defining a custom model are exported here.
"""

from bayesimg.engine.forward_model.model import (
    Formula,
    Model,
    Parameter,
    PerVolume,
    PerVoxel,
    Term,
    amplitude,
)

__all__ = ["Formula", "Model", "Parameter", "PerVolume", "PerVoxel", "Term", "amplitude"]
