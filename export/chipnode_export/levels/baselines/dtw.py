"""Dynamic time warping as ONNX nodes."""

import numpy as np

from chipnode.imaging.arrays import FloatArray, IndexArray
from chipnode_export.onnx_graph import GraphBuilder

_PADDING_VALUE = 1e15
"""The padding at both ends of a series. Its square, summed along any path, is still finite in float32."""

_CELLS_PER_STEP = 1 << 16
"""The approximate number of cells per step, so that the step's arrays fit in the processor's cache."""


def write_dtw(graph: GraphBuilder, series: str, prototypes: FloatArray, band: int) -> str:
    """Add nodes for the DTW distance: the root of the minimum sum of squared differences along a warping path.

    Args:
        graph: The graph to extend.
        series: The name of the input tensor, `[n, length]`.
        prototypes: The reference series, `[m, length]`.
        band: The maximum offset between matched positions. It must be even.

    Returns:
        The name of the distances, `[n, m]`.
    """
    prototype_count, length = prototypes.shape
    half_band = min(band, length) // 2
    chunk_size = max(1, _CELLS_PER_STEP // ((2 * half_band + 1) * prototype_count))
    columns = graph.add_node(
        "Pad", graph.add_node("Transpose", series), [half_band, 0, half_band + 1, 0], _PADDING_VALUE
    )
    references = graph.add_constant(
        np.pad(prototypes.T, ((half_band, half_band), (0, 0)), constant_values=-_PADDING_VALUE)
    )

    def write_chunk(body: GraphBuilder, iteration: str, previous_sums: str) -> list[str]:
        # Each pair of a chip and a prototype gets a column: onnxruntime is slow to broadcast short rows.
        start = body.add_node("Mul", iteration, [chunk_size])
        chunk = body.add_node("Slice", columns, start, body.add_node("Add", start, [chunk_size]), [1])
        x = body.add_node(
            "Flatten", body.add_node("Expand", body.add_node("Unsqueeze", chunk, [2]), [1, 1, prototype_count])
        )
        y = body.add_node(
            "Tile", references, body.add_node("Concat", [1], body.add_node("Shape", chunk, start=1), axis=0)
        )
        return [body.add_node("Concat", previous_sums, _write_band_sweep(body, x, y, length, half_band), axis=0)]

    series_count = graph.add_node("Gather", graph.add_node("Shape", series), 0)
    [sums] = graph.add_loop(
        graph.add_node("Div", graph.add_node("Add", series_count, chunk_size - 1), chunk_size),
        [np.zeros(0)],
        write_chunk,
    )
    return graph.add_node("Sqrt", graph.add_node("Reshape", sums, [-1, prototype_count]))


def _write_band_sweep(graph: GraphBuilder, x: str, y: str, length: int, half_band: int) -> str:
    """Add a loop that fills two anti-diagonals of the band per step, as `[cell, pair]`. Return the last cell.

    An anti-diagonal depends only on the two before it, so it takes a few vectorized operations. At step t, the even one
    holds the cells (t + a, t − a) for |a| ≤ `half_band`, and the odd one (t + a + 1, t − a).
    """
    cells = np.arange(2 * half_band + 1)
    lower_neighbours = np.maximum(cells - 1, 0)
    upper_neighbours = np.minimum(cells + 1, cells[-1])

    def write_step(body: GraphBuilder, t: str, even: str, odd: str) -> list[str]:
        column = body.add_node("Gather", y, body.add_node("Add", t, cells[::-1]))

        def write_diagonal(rows: str, diagonal: str, previous: str, neighbours: IndexArray) -> str:
            difference = body.add_node("Sub", body.add_node("Gather", x, rows), column)
            min_cost = body.add_node(
                "Min", body.add_node("Min", body.add_node("Gather", previous, neighbours), previous), diagonal
            )
            return body.add_node("Add", body.add_node("Mul", difference, difference), min_cost)

        rows = body.add_node("Add", t, cells)
        even = write_diagonal(rows, even, odd, lower_neighbours)
        # The last odd cell lies outside the band, so it reads the padding.
        rows = body.add_node("Where", cells < cells[-1], body.add_node("Add", rows, 1), -1)
        return [even, write_diagonal(rows, odd, even, upper_neighbours)]

    pair_count = graph.add_node("Shape", x, start=1)
    starts = np.where(cells == half_band, 0, np.inf), np.full(len(cells), np.inf)
    even, _ = graph.add_loop(
        length, [graph.add_node("Expand", start[:, None], pair_count) for start in starts], write_step
    )
    return graph.add_node("Gather", even, half_band)
