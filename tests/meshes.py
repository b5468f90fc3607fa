"""Sphere meshes, with geometry and smooth noise computed independently of the package."""

import collections
import functools
import itertools
import math

import numpy as np
import scipy

from bayesimg.geometry.mesh import MeshDomain

RADIUS = 50.0


@functools.cache
def create_sphere(subdivision_count=4, jitter=0.0):
    """Return an icosphere. `jitter` is the SD of its vertices' displacement, in edge lengths."""
    signs = itertools.product((-1, 1), repeat=2)
    points = np.array(
        [np.roll([0, a, b * (1 + 5**0.5) / 2], k) for a, b in signs for k in range(3)]
    )
    for _ in range(subdivision_count):
        edges = list_edges(scipy.spatial.ConvexHull(points).simplices)
        points = np.vstack([points, points[edges].mean(axis=1)])
        points /= np.linalg.norm(points, axis=1, keepdims=True)
    faces = scipy.spatial.ConvexHull(points).simplices
    points += np.random.default_rng(0).normal(0, jitter * 1.2 / 2**subdivision_count, points.shape)
    points *= RADIUS / np.linalg.norm(points, axis=1, keepdims=True)
    return MeshDomain.from_arrays(points, faces)


def list_edges(faces):
    return np.unique(np.sort(faces[:, [[0, 1], [1, 2], [2, 0]]].reshape(-1, 2)), axis=0)


def compute_great_circle_distances(sphere, indices=slice(None)):
    cosines = sphere.vertices[indices] @ sphere.vertices.T / RADIUS**2
    return RADIUS * np.arccos(np.clip(cosines, -1, 1))


def draw_smooth_noise(rng, sphere, kernel_sd, map_count):
    """Return standard normal [map, vertex], smoothed by a Gaussian of `kernel_sd` mm."""
    kernel = np.exp(-0.5 * (compute_great_circle_distances(sphere) / max(kernel_sd, 0.01)) ** 2)
    return rng.standard_normal((map_count, len(kernel))) @ kernel / np.linalg.norm(kernel, axis=0)


def build_incidence_matrix(mesh):
    """Return B [edge, vertex], for which B'B is the cotangent Laplacian over the area per vertex."""
    weights, area = collections.defaultdict(float), 0.0
    for face in mesh.faces:
        for apex, first, second in (np.roll(face, shift) for shift in range(3)):
            a, b, c = (
                math.dist(mesh.vertices[i], mesh.vertices[j])
                for i, j in ((apex, first), (apex, second), (first, second))
            )
            angle = math.acos((a**2 + b**2 - c**2) / (2 * a * b))
            weights[min(first, second), max(first, second)] += 0.5 / math.tan(angle)
        area += a * b * math.sin(angle) / 2
    roots = np.sqrt(np.array(list(weights.values())) * len(mesh.vertices) / area)
    rows = np.arange(len(roots)).repeat(2)
    return scipy.sparse.csr_array(
        (np.outer(roots, (1, -1)).ravel(), (rows, np.ravel(list(weights))))
    )
