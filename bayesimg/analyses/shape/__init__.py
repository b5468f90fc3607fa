"""Shape and appearance models of one structure (Patenaude et al. 2011).

`train_shape` learns a model from `Subject`s, `fit_shape` segments an image with it, and
`groups.relate_shapes` relates meshes to covariates.
"""

from bayesimg.analyses.shape.fitting import ShapeFit, fit_shape
from bayesimg.analyses.shape.model import ShapeModel
from bayesimg.analyses.shape.training import Subject, train_shape

__all__ = ["ShapeFit", "ShapeModel", "Subject", "fit_shape", "train_shape"]
