"""Matrix products."""

from collections.abc import Hashable

from strategy_utils.partition.rules.labels import Axes, broadcasting, labelled
from strategy_utils.partition.rules.registry import Node, NotKnown


@labelled("MatMul BatchMatMulV2 BatchMatMulV3")
def matrix_product(node: Node) -> Axes:
    """A matrix product is the sum over k of a[..., i, k] * b[..., k, j]."""
    op = node.op
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    inputs = [
        [*broadcasting(node.rank(index) - 2), *(reversed(last) if op.get_attr(flag) else last)]
        for index, (last, flag) in enumerate(zip(("ik", "kj"), flags, strict=True))
    ]
    return Axes(inputs, [[*broadcasting(max(map(len, inputs)) - 2), *"ij"]])


@labelled("Einsum")
def einsum(node: Node) -> Axes:
    """An einsum's equation gives its labels. Only the axes of an ellipsis broadcast."""

    def labels(term: str, extra: int) -> list[Hashable]:
        before, ellipsis, after = term.partition("...")
        axes = [*before, *broadcasting(extra if ellipsis else 0), *after]
        if len(set(axes)) < len(axes):  # A diagonal.
            raise NotKnown
        return axes

    given, result = node.op.get_attr("equation").decode().split("->")
    terms = given.split(",")
    extras = [node.rank(index) - len(term.replace("...", "")) for index, term in enumerate(terms)]
    return Axes(list(map(labels, terms, extras)), [labels(result, max(extras))])
