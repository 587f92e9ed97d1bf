"""Ops that compute each entry of their output from the same entry of their inputs."""

import tensorflow as tf

from strategy_utils.partition import sizes
from strategy_utils.partition.placements import REPLICATE, Shard, needs_combining
from strategy_utils.partition.plan import LocalOp, OpPlan
from strategy_utils.partition.rules.labels import (
    ANY_RANK,
    Axes,
    along_a_label,
    broadcasting,
    labelled,
)
from strategy_utils.partition.rules.registry import Node, NotKnown, rule


@labelled("""
    Abs Acos Acosh Angle AsString Asin Asinh Atan Atanh BesselI0 BesselI0e BesselI1 BesselI1e
    Bucketize Cast Ceil CheckNumerics CheckNumericsV2 ComplexAbs Conj Cos Cosh Digamma Elu Erf Erfc
    Erfinv Exp Expm1 Floor Identity Imag Inv Invert IsFinite IsInf IsNan LeakyRelu Lgamma Log Log1p
    LogicalNot Ndtri Neg OnesLike PopulationCount Real Reciprocal Relu Relu6 Rint Round Rsqrt Selu
    Sigmoid Sign Sin Sinh Snapshot Softplus Softsign Sqrt Square StaticRegexFullMatch
    StaticRegexReplace StopGradient StringLength StringLower StringStrip StringToHashBucket
    StringToHashBucketFast StringToHashBucketStrong StringToNumber StringUpper Tan Tanh ZerosLike
    FakeQuantWithMinMaxArgs
""")
def unary(node: Node) -> Axes:
    """Each entry of the output depends on the same entry of the input alone."""
    return Axes([ANY_RANK], [ANY_RANK])


@labelled("""
    AddN ApproximateEqual EluGrad FakeQuantWithMinMaxArgsGradient InvGrad LeakyReluGrad
    ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad SigmoidGrad SoftplusGrad SoftsignGrad
    SqrtGrad TanhGrad
""")
def of_one_shape(node: Node) -> Axes:
    """All inputs have the output's shape, and meet entry by entry."""
    return Axes([ANY_RANK] * len(node.infos), [ANY_RANK])


@labelled("""
    Add AddV2 Atan2 Betainc BitwiseAnd BitwiseOr BitwiseXor ClipByValue Complex Div DivNoNan Equal
    FloorDiv FloorMod Greater GreaterEqual Igamma Igammac LeftShift Less LessEqual LogicalAnd
    LogicalOr Maximum Minimum Mod Mul MulNoNan NextAfter NotEqual Polygamma Pow RealDiv RightShift
    SelectV2 SquaredDifference StringJoin Sub TruncateDiv TruncateMod Xdivy Xlog1py Xlogy Zeta
""")
def broadcast_against_each_other(node: Node) -> Axes:
    """The inputs meet entry by entry, once their axes are lined up from the last.

    But `==` and `!=` give a scalar for shapes that do not fit, so those must be known to.
    """
    if node.op.type in ("Equal", "NotEqual") and not node.op.get_attr("incompatible_shape_error"):
        pairs = zip(node.shape(0)[::-1], node.shape(1)[::-1], strict=False)
        if not all(1 in pair or sizes.are_equal(*pair) for pair in pairs):
            raise NotKnown
    ranks = list(map(node.rank, range(len(node.infos))))
    return Axes(list(map(broadcasting, ranks)), [broadcasting(max(ranks))])


@labelled("Select")
def select(node: Node) -> Axes:
    """The condition has the leading axes of the two choices, and chooses for each index alone."""
    return Axes([range(node.rank(0)), ANY_RANK, ANY_RANK], [ANY_RANK])


@labelled("Bitcast")
def bitcast(node: Node) -> Axes:
    """A bitcast between types of different sizes only adds or drops a last axis."""
    rank = node.rank(0) - (node.op.inputs[0].dtype.size < node.op.outputs[0].dtype.size)
    return Axes([range(rank)], [range(rank)])


@labelled("LookupTableFindV2")
def table_lookup(node: Node) -> Axes:
    """A lookup treats each key by itself. A table that the step writes never comes here."""
    if node.rank(2):  # The default may have a value for each key.
        raise NotKnown
    keys_may_be_vectors = node.op.outputs[0].shape.rank != node.rank(1)
    kept = range(node.rank(1) - keys_may_be_vectors)
    return Axes([(), kept], [kept])


@rule("EnsureShape PlaceholderWithDefault")
def stating_its_shape(node: Node) -> OpPlan | None:
    """The op returns its input, so only the shape that it states must become the shard's."""
    plan = along_a_label(node, Axes([ANY_RANK], [ANY_RANK]))

    def lower(local: LocalOp) -> list[tf.Tensor]:
        shape = local.mesh.local_shape(node.op.outputs[0], plan.outputs[0])  # type: ignore[union-attr]
        return local.copy(shape=tf.compat.v1.AttrValue(shape=shape.as_proto()))

    return plan and OpPlan(plan.inputs, plan.outputs, lower)


@rule("IdentityN")
def identities(node: Node) -> OpPlan:
    """Each output is its input, in whatever placement that has."""
    held = [REPLICATE if needs_combining(x.placement) else x.placement for x in node.infos]
    return OpPlan(held, held, values=[info.value for info in node.infos])


@rule("Assert StringFormat")
def assertion(node: Node) -> OpPlan | None:
    """An assertion's condition is whole, so all replicas fail together. Each shows its own rows."""
    if node.op.type == "Assert":
        shown = [None if isinstance(x.placement, Shard) else REPLICATE for x in node.infos[1:]]
        return OpPlan([REPLICATE, *shown], [])
    if not all(user.type == "Assert" for user in node.op.outputs[0].consumers()):
        return None
    shown = [None if isinstance(x.placement, Shard) else REPLICATE for x in node.infos]
    return OpPlan(shown, [REPLICATE], equals_whole=False)
