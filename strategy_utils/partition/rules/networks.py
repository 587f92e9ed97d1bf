"""The kernels of layers: convolutions, pooling, images, normalisation and recurrence."""

from collections.abc import Hashable

from strategy_utils.partition.rules.labels import (
    Axes,
    Broadcasting,
    ShapeArgument,
    all_but,
    labelled,
)
from strategy_utils.partition.rules.registry import Node, NotKnown

# A letter for each input, and then for each output. r: it has the examples on its first axis.
# s: it is a shape that begins with their number. +: it is a sum over them. A dot: none of these.
_FORMS = {
    "r:r": "AvgPool AvgPool3D MaxPool MaxPool3D LRN DepthToSpace SpaceToDepth ExtractImagePatches"
    " ExtractVolumePatches",
    "r:rr": "MaxPoolWithArgmax",
    "r.:r": "Conv Conv2D Conv3D DepthwiseConv2dNative Dilation2D ResizeArea ResizeBicubic"
    " ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad",
    "r...:r": "ScaleAndTranslate",
    "rr:r": "ResizeBicubicGrad ResizeBilinearGrad LowerBound UpperBound",
    "rr.:r": "InTopKV2",
    "rr..:r": "ImageProjectiveTransformV3 ScaleAndTranslateGrad",
    "rr:rr": "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits",
    "rrr:r": "LRNGrad MaxPoolGrad MaxPoolGradGrad MaxPool3DGrad MaxPool3DGradGrad",
    "sr:r": "AvgPoolGrad AvgPool3DGrad",
    "s.r:r": "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
    "r.r:+": "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter",
}
_FORM_OF = {name: form for form, names in _FORMS.items() for name in names.split()}
_TAKE_ONE_ROW_FOR_ALL = ("ImageProjectiveTransformV3", "SoftmaxCrossEntropyWithLogits")


@labelled(_FORM_OF)
def by_example(node: Node) -> Axes:
    """The kernel treats each index of the first axis by itself."""
    op = node.op
    if op.type == "MaxPoolWithArgmax" and op.get_attr("include_batch_in_index"):
        raise NotKnown
    pools_rows = "Pool" in op.type and op.get_attr("ksize")[0] != 1
    if pools_rows or (op.type == "Conv" and not op.get_attr("batch_dims")):
        raise NotKnown
    if op.type == "SoftmaxCrossEntropyWithLogits" and node.rank(0) != node.rank(1):
        raise NotKnown
    inputs, outputs = _FORM_OF[op.type].split(":")
    if inputs[0] == "s" and len(node.sizes(0)) < 4:  # It may give the image's size alone.
        raise NotKnown
    first: list[Hashable] = [Broadcasting(0) if op.type in _TAKE_ONE_ROW_FOR_ALL else 0]
    given = [{"r": first, "s": ShapeArgument(first), ".": ()}[letter] for letter in inputs]
    return Axes(given, [first if letter == "r" else () for letter in outputs])  # type: ignore[arg-type]


def _channel(node: Node) -> int:
    is_first = node.op.get_attr("data_format").startswith(b"NC")
    return 1 if is_first else node.rank(0) - 1


@labelled("BiasAdd BiasAddGrad")
def bias(node: Node) -> Axes:
    """The bias is added at each index of the other axes, so its gradient is a sum over those."""
    labels = all_but(node.rank(0), [_channel(node)])
    return Axes([labels], [labels if node.op.type == "BiasAdd" else ()])


@labelled("FusedBatchNormV3 FusedBatchNormGradV3")
def fused_normalisation(node: Node) -> Axes:
    """Batch normalisation treats each example by itself, or in training each channel.

    Keras 2's LayerNormalization trains it with the examples as its channels.
    """
    is_gradient = node.op.type == "FusedBatchNormGradV3"
    if not node.op.get_attr("is_training"):
        if is_gradient:
            return Axes([[0], [0]], [[0], (), (), None, None])
        return Axes([[0]], [[0], *[None] * 5])
    image, vector = [*[None] * _channel(node), 0], [0]
    if is_gradient:
        return Axes([image, image, vector, vector, vector], [image, vector, vector, None, None])
    if node.op.get_attr("exponential_avg_factor") != 1:
        raise NotKnown
    return Axes([image, vector, vector], [image, *[vector] * 4, None])


@labelled("""
    FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsGradient
    FakeQuantWithMinMaxVarsPerChannel FakeQuantWithMinMaxVarsPerChannelGradient
""")
def fake_quantisation(node: Node) -> Axes:
    """Each entry is rounded by itself, so the gradients of the range are sums over the entries.

    If each channel has a range of its own, the last axis stays whole.
    """
    labels = all_but(node.rank(0), [-1] if "PerChannel" in node.op.type else [])
    if node.op.type.endswith("Gradient"):
        return Axes([labels, labels], [labels, (), ()])
    return Axes([labels], [labels])


@labelled("CudnnRNNV3 CudnnRNNBackpropV3")
def cudnn(node: Node) -> Axes:
    """Each sequence of an RNN has states of its own. A GRU has scalars for the second state."""
    op = node.op
    rows: list[int | None] = [None, 0] if op.get_attr("time_major") else [0]
    cell = rows if op.get_attr("rnn_mode") == b"lstm" else None
    given = [rows, rows, cell or (), (), [0]]
    if op.type == "CudnnRNNV3":
        return Axes(given, [rows, rows, cell, None, None])
    return Axes([*given, *[rows, rows, cell or ()] * 2], [rows, rows, cell, ()])


@labelled("ReverseSequence")
def reverse_sequence(node: Node) -> Axes:
    """Each example is reversed by its own length."""
    axis = node.op.get_attr("batch_dim") % node.rank(0)
    labels = [*[None] * axis, axis]
    return Axes([labels, [axis]], [labels])


@labelled("CombinedNonMaxSuppression")
def suppression_of_boxes(node: Node) -> Axes:
    """Boxes compete only within their image, and are padded to a length that no image decides."""
    return Axes([[0], [0]], [[0]] * 4)
