"""Render network diagrams."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bayesimg.report.contents import NetworkDiagram
from bayesimg.report.figures import open_figure, render_figure
from bayesimg.report.mosaic import Drawing

_EDGE_CURVATURE = 0.16
_MAX_EDGE_LABELS = 24


def _draw_graph(axes: Any, graph: NetworkDiagram) -> None:
    node_count = len(graph.nodes)
    circle = np.exp(
        1j * (np.pi / 2 + np.pi / node_count - 2 * np.pi * np.arange(node_count) / node_count)
    )
    positions = dict(zip(graph.nodes, circle, strict=True))
    node_style = {"boxstyle": "round,pad=0.5", "facecolor": "#eef2f6", "edgecolor": "#56708a"}
    alignment = {"ha": "center", "va": "center"}
    patches = {
        name: axes.text(
            position.real, position.imag, name, bbox=node_style, **alignment
        ).get_bbox_patch()
        for name, position in positions.items()
    }
    max_value = max((abs(edge.value) for edge in graph.arrows), default=0.0) or 1.0
    external_counts = dict.fromkeys(graph.nodes, 0)
    for edge in graph.arrows:
        end, label = positions[edge.target], f"{edge.value:.2f}"
        if edge.source in positions and edge.source != edge.target:
            start, curvature = positions[edge.source], _EDGE_CURVATURE
            # Offset from the midpoint, where edges across the circle would intersect.
            label_position = start + (0.35 - 0.455j * curvature) * (end - start)
        else:
            # Inputs and self-connections are drawn outside the circle.
            edge_index = external_counts[edge.target] = external_counts[edge.target] + 1
            direction = np.exp(0.9j * (edge_index // 2) * (-1) ** edge_index)
            start = label_position = end * (1 + 0.75 * direction)
            source = "self-connection" if edge.source in positions else edge.source
            curvature, label = 0.0, f"{source}\n{label}"
        colour = "#c8431f" if edge.value > 0 else "#1f77b4"
        style = {
            "arrowstyle": "-|>",
            "connectionstyle": f"arc3,rad={curvature}",
            "color": colour,
            "linewidth": 0.8 + 2.5 * abs(edge.value) / max_value,
            "linestyle": "-" if edge.certain else "--",
            "alpha": 1.0 if edge.certain else 0.35,
            "patchA": patches.get(edge.source) if curvature else None,
            "patchB": patches[edge.target],
        }
        axes.annotate("", (end.real, end.imag), (start.real, start.imag), arrowprops=style)
        if not curvature or len(graph.arrows) <= _MAX_EDGE_LABELS:
            background = {"facecolor": "white", "edgecolor": "none", "pad": 1}
            axes.text(
                label_position.real,
                label_position.imag,
                label,
                color=colour,
                bbox=background,
                size=8,
                **alignment,
            )
    axes.set(xlim=(-2, 2), ylim=(-2, 2), aspect="equal", title=graph.title)
    axes.set_axis_off()


def draw_graphs(graphs: Sequence[NetworkDiagram]) -> Drawing:
    """Draw graphs in three columns."""
    row_count = -(-len(graphs) // 3)
    with open_figure(4.3 * row_count) as figure:
        figure.subplots_adjust(0, 0, 1, 1 - 0.07 / row_count, 0, 0.08)
        for number, graph in enumerate(graphs, 1):
            _draw_graph(figure.add_subplot(row_count, 3, number), graph)
        return render_figure(figure)
