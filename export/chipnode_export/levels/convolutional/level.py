"""A level that trains a small convolutional network on the images of its view."""

from typing import Annotated, Self

import numpy as np
from msgspec import Meta, field

from chipnode.recognition.views.vector import IMAGE_PARTS, VectorView, reshape_to_square
from chipnode.utils.errors import ChipnodeError
from chipnode_export.levels.base import Level, PositiveInt, TrainingExamples
from chipnode_export.levels.open_set import TemplateGate, select_fixed_gate, write_fixed_gate
from chipnode_export.onnx_graph import GraphBuilder, run_nodes

_SIDE_RANGE = (8, 64)
"""The supported image sides, in pixels. The network halves the side three times, and its cost grows with the area."""

_GATE_PASS_FRACTION = 0.8
"""The fixed gate is the strictest that this fraction of the training chips pass."""


class ConvolutionalLevel(Level):
    """A level that trains a small convolutional network. Each image of the view is one input channel."""

    width: Annotated[int, Meta(ge=1, le=64)] = 16
    """The number of channels of the first layer. Later layers have two and four times as many."""
    step_count: PositiveInt = field(default=600, name="steps")
    """The number of optimizer steps in each fit, on 64 images each."""
    use_size: bool = field(default=False, name="size")
    """Whether the object's size is an input too. It requires a view of kind `thumbnail` or `overview`."""

    def fit(self, examples: TrainingExamples) -> Self:
        # JAX takes seconds to import, which the other levels need not wait for.
        from chipnode_export.levels.convolutional.network import ClassifierNetwork

        self._fit_input(examples)
        images = run_nodes(self._write_images, examples.views)
        # A flip would move a radar target's shadow to the wrong side.
        flip = isinstance(examples.view, VectorView)
        self.network_ = ClassifierNetwork(images, examples.labels, self.width, self.step_count, flip)
        self.gate_ = TemplateGate(run_nodes(self.network_.write_embedding, images), examples.labels)
        self.fixed_gate_ = select_fixed_gate(examples, _GATE_PASS_FRACTION)
        return self

    def write_nodes(self, graph: GraphBuilder, view: str) -> tuple[str, str]:
        embedding = self.network_.write_embedding(graph, self._write_images(graph, view))
        open_set_score = self.gate_.write_nodes(graph, embedding)
        if self.fixed_gate_:
            passed = graph.slice_columns(view, self.part_slices_[self.fixed_gate_])
            open_set_score = write_fixed_gate(graph, open_set_score, passed)
        return self.network_.write_logits(graph, embedding), open_set_score

    def _fit_input(self, examples: TrainingExamples) -> None:
        """Locate the images in the view, and measure the mean of the size."""
        views = examples.views
        self.part_slices_ = examples.view.part_slices if isinstance(examples.view, VectorView) else {}
        image_slices = [columns for part, columns in self.part_slices_.items() if part in IMAGE_PARTS]
        if not image_slices and views.ndim < 3:
            raise ChipnodeError("a `convolutional` level requires a view with an image, such as `thumbnail`")
        if self.use_size and "size" not in self.part_slices_:
            raise ChipnodeError(
                "a `convolutional` level with `size` true requires a view of kind `thumbnail` or `overview`"
            )
        # A view's images are adjacent, and have the same side.
        self.image_columns_ = slice(image_slices[0].start, image_slices[-1].stop) if image_slices else None
        self.side_ = (reshape_to_square(views[:1, image_slices[0]]) if image_slices else views).shape[-1]
        if not _SIDE_RANGE[0] <= self.side_ <= _SIDE_RANGE[1]:
            raise ChipnodeError(
                f"the view of a `convolutional` level has `size` {self.side_}; "
                f"set it to between {_SIDE_RANGE[0]} and {_SIDE_RANGE[1]}"
            )
        if self.use_size:
            self.mean_size_ = views[:, self.part_slices_["size"]].mean(axis=0)

    def _write_images(self, graph: GraphBuilder, view: str) -> str:
        """Add the nodes that convert the tensor `view` to `[n, channels, side, side]`. A size is a constant channel."""
        pixels = graph.slice_columns(view, self.image_columns_) if self.image_columns_ else view
        images = graph.add_node("Reshape", pixels, [0, -1, self.side_, self.side_])
        if not self.use_size:
            return images
        size = graph.add_node("Sub", graph.slice_columns(view, self.part_slices_["size"]), self.mean_size_)
        planes = graph.add_node("Expand", graph.add_node("Unsqueeze", size, [2, 3]), np.array([self.side_] * 2))
        return graph.add_node("Concat", images, planes, axis=1)
