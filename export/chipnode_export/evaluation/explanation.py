"""A figure that explains one decision: each level's view, and the masses before and after fusion."""

import warnings
from pathlib import Path

import matplotlib
import numpy as np
import onnx
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from chipnode.imaging.arrays import FloatArray, ImageArray, MassArray
from chipnode.imaging.chips import to_chip, to_single_band
from chipnode.imaging.thumbnails import stretch_contrast
from chipnode.recognition.batch import Batch
from chipnode.recognition.cascade import CascadeResults
from chipnode.recognition.decision import Decision
from chipnode.recognition.evidence import CLASSES
from chipnode.recognition.recognizer import Recognizer
from chipnode.recognition.session import OnnxSession
from chipnode.recognition.views import View
from chipnode.recognition.views.thermal.segmentation import segment_target
from chipnode.recognition.views.thermal.shape import DESCRIPTOR_SLICE, Profile, SegmentedView
from chipnode.recognition.views.vector import IMAGE_PARTS, Part, VectorView, reshape_to_square
from chipnode.utils.errors import ChipnodeError

MAX_DISPLAYED_CLASSES = 6
"""The maximum number of classes with a separate bar. Those with the highest mass are shown."""

_BLUE = "#2a6fb0"
_ORANGE = "#e08214"
_GREY = "#999999"


def save_explanation(recognizer: Recognizer, chip: ImageArray, output_path: Path, title: str) -> None:
    """Write the figure of `draw_explanation` as a PNG file to `output_path`.

    Raises:
        ChipnodeError: `output_path` cannot be written.
    """
    # File and class names are user text: do not parse `$` as math, or warn of missing glyphs.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "axes.titlesize": 10}):
        figure = draw_explanation(recognizer, chip, title)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
                figure.savefig(output_path, format="png", dpi=100)
        except OSError as error:
            raise ChipnodeError(f"cannot write {output_path}: {error.strerror}; choose a writable directory") from None


def draw_explanation(recognizer: Recognizer, chip: ImageArray, title: str) -> Figure:
    """Classify `chip` with `recognizer`, and return a figure headed `title`.

    The first row shows the chip and the decision. Each level that ran has a further row.
    """
    batch = Batch([to_chip(chip)[None]])
    results = recognizer.infer_batch(batch)
    [decision] = recognizer.build_decisions(results, Decision)
    figure = Figure((12, 0.7 + 2.7 * (1 + decision.level)), layout="constrained")
    figure.suptitle(f"{_truncate_text(title, 110)}\n{_format_summary(decision)}")
    header_axes, *rows = figure.subplots(1 + decision.level, 3, squeeze=False, width_ratios=(1, 1, 1.2))

    _draw_image(header_axes[0], to_single_band(batch.stacks[0][0]), "Chip")
    if not decision.level:
        _draw_note(header_axes[1], "No level can score a chip that is\nblank, invalid or of the wrong size")
        header_axes[2].set_axis_off()
        return figure
    _draw_silhouette(header_axes[1], to_single_band(batch.stacks[0][0]), recognizer.views[decision.level - 1])
    class_indices = _select_top_classes(results)
    heading = "Masses after fusion" if decision.fused else f"Final masses: level {decision.level}, not fused"
    _draw_masses(header_axes[2], results.masses[0], recognizer.classes, class_indices, heading, _ORANGE)

    for index, (view_axes, prototype_axes, mass_axes) in enumerate(rows):
        view = recognizer.views[index]
        name = _truncate_text(recognizer.manifest.levels[index].name)
        view_values = batch.get_view(view, np.arange(1))
        _draw_view(view_axes, view, view_values[0], f"View of level {index + 1} ({name})")
        if prototype := _find_nearest_prototype(recognizer.bundle.graphs[index], view_values):
            _draw_view(
                prototype_axes,
                view,
                prototype[0],
                f"Nearest prototype: {_truncate_text(recognizer.classes[prototype[1]])}",
            )
        else:
            _draw_note(prototype_axes, "This level stores no prototypes")
        heading = f"Masses of level {index + 1}, before fusion"
        _draw_masses(mass_axes, results.evidence[index, 0], recognizer.classes, class_indices, heading, _BLUE)
    return figure


def _format_summary(decision: Decision) -> str:
    if decision.label is not None:
        label = _truncate_text(decision.label)
        return f"recognized as {label}, confidence {decision.confidence:.2f} (margin × open-set score)"
    best_class_suffix = "" if decision.best is None else f"; best class {_truncate_text(decision.best)}"
    return f"{decision.outcome} ({decision.reason}){best_class_suffix}"


def _find_nearest_prototype(graph: bytes, view_values: FloatArray) -> tuple[FloatArray, int] | None:
    """Return the prototype nearest to `view_values` and its class index; `None` if `graph` stores none."""
    model = onnx.load_from_string(graph)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if "likeness" not in metadata:
        return None
    model.graph.output[0].CopyFrom(onnx.helper.make_empty_tensor_value_info(metadata["likeness"]))
    nearest_index = OnnxSession(model.SerializeToString())(view_values).argmax()
    constants = {constant.name: constant for constant in model.graph.initializer}
    views, labels = (onnx.numpy_helper.to_array(constants[metadata[key]]) for key in ("patterns", "pattern_classes"))
    return views[nearest_index].astype(np.float32), int(labels[nearest_index])


def _select_top_classes(results: CascadeResults) -> list[int]:
    """Return the class indices to show in every panel: those with the highest mass in the result or any level."""
    class_masses = np.vstack([results.masses[0], results.evidence[:, 0]])[:, CLASSES]
    top_indices = np.argsort(-class_masses.max(axis=0))[:MAX_DISPLAYED_CLASSES].tolist()
    return sorted(top_indices, key=lambda label: -class_masses[0, label])


def _draw_masses(
    axes: Axes, masses: MassArray, classes: tuple[str, ...], class_indices: list[int], title: str, colour: str
) -> None:
    bars = [(_truncate_text(classes[class_index]), masses[class_index], colour) for class_index in class_indices]
    if omitted_count := len(classes) - len(class_indices):
        bars.append((f"({omitted_count} more)", np.delete(masses[CLASSES], class_indices).sum(), colour))
    bars += zip(("(none of these)", "(don't know)"), masses[-2:], (_GREY, _GREY), strict=True)
    names, values, colours = zip(*bars, strict=True)
    axes.bar_label(axes.barh(range(len(bars)), values, color=colours, tick_label=names), fmt="%.2f", padding=3)
    axes.set(title=title, xlim=(0, 1.15), xticks=(0, 0.5, 1))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def _draw_silhouette(axes: Axes, chip: ImageArray, view: View) -> None:
    if not isinstance(view, SegmentedView):
        axes.set_axis_off()
    elif target := segment_target(chip, view.threshold):
        _draw_image(axes, target.silhouette, "Silhouette" + ("" if target.is_salient else ", not salient"))
    else:
        _draw_note(axes, "No object found")


def _draw_view(axes: Axes, view: View, view_values: FloatArray, title: str) -> None:
    axes.set_title(title)
    if isinstance(view, VectorView) and (
        drawable_parts := [part for part in view.part_slices if part in (*IMAGE_PARTS, "outline")]
    ):
        axes.set_axis_off()
        row_count = (len(drawable_parts) + 1) // 2
        for index, part in enumerate(drawable_parts):
            bounds = (index % 2 * 0.51, 1 - (index // 2 + 1) / row_count, 0.49, 0.97 / row_count)
            _draw_part(axes.inset_axes(bounds, aspect="equal"), part, view_values[view.part_slices[part]])
    elif view_values.ndim > 1:
        # Draw bands or channels side by side.
        _draw_image(axes, np.hstack([*view_values.reshape(-1, *view_values.shape[-2:])]), title)
    else:
        values = view_values[DESCRIPTOR_SLICE] if isinstance(view, Profile) else view_values.ravel()
        axes.fill_between(range(len(values)), values, facecolor="#d6e4f2", edgecolor=_BLUE)
        axes.spines[["top", "right"]].set_visible(False)


def _draw_part(axes: Axes, part: Part, values: FloatArray) -> None:
    if part in IMAGE_PARTS:
        _draw_image(axes, reshape_to_square(values), "")
        axes.text(0.03, 0.97, part, color="orange", size="small", va="top", transform=axes.transAxes)
    else:
        axes.fill(*values.reshape(2, -1), facecolor="#d6e4f2", edgecolor=_BLUE)
        axes.invert_yaxis()
        axes.set_axis_off()


def _draw_image(axes: Axes, image: ImageArray, title: str) -> None:
    axes.imshow(stretch_contrast(image), cmap="gray")
    axes.set(title=title, xticks=(), yticks=())


def _draw_note(axes: Axes, text: str) -> None:
    axes.text(0.5, 0.5, text, ha="center", va="center", color=_GREY)
    axes.set_axis_off()


def _truncate_text(text: str, width: int = 28) -> str:
    """Return `text` as one printable line of at most `width` characters.

    The end is kept, as names differ most there.
    """
    line = "".join(character if character.isprintable() else "?" for character in text)
    return line if len(line) <= width else f"…{line[1 - width :]}"
