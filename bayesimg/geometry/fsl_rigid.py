"""FSL's six parameters of a rigid matrix: rotations about x, y and z, then translations.

M x = R (x - centre) + centre + t, where Rᵀ is the product Rz Ry Rx of right-handed rotations.
"""

import numpy as np

from bayesimg.arrays import Floats


def decompose_rigid_matrices(matrices: Floats, centre: Floats) -> Floats:
    """Return the parameters, [..., 6], of `matrices`, [..., 4, 4]. Angles are in radians."""
    rotations = matrices[..., :3, :3]
    angles = (
        np.arctan2(rotations[..., 1, 2], rotations[..., 2, 2]),
        np.arctan2(-rotations[..., 0, 2], np.hypot(rotations[..., 0, 0], rotations[..., 0, 1])),
        np.arctan2(rotations[..., 0, 1], rotations[..., 0, 0]),
    )
    translations = rotations @ centre + matrices[..., :3, 3] - centre
    return np.concatenate([np.stack(angles, axis=-1), translations], axis=-1)


def build_rigid_matrix(parameters: Floats, centre: Floats) -> Floats:
    """Return the matrix, [4, 4], of six `parameters`: the inverse of the decomposition."""
    matrix = np.eye(4)
    for axis, angle in enumerate(parameters[:3]):
        rotation, plane = np.eye(4), [(axis + 1) % 3, (axis + 2) % 3]
        cosine, sine = np.cos(angle), np.sin(angle)
        rotation[np.ix_(plane, plane)] = [[cosine, sine], [-sine, cosine]]
        matrix = matrix @ rotation
    matrix[:3, 3] = centre + parameters[3:] - matrix[:3, :3] @ centre
    return matrix
