"""Choosing how one op is divided, given how its inputs are held.

Every rule is exact by itself. Where none applies the op gets whole inputs, so an op that is new to
us is slow at worst.
"""

import math

import tensorflow as tf

from strategy_utils.training import marks
from strategy_utils.training.planning import axes, containers, op_kinds, reshapes, sizes
from strategy_utils.training.planning.labels import Labels, ShapeArgument
from strategy_utils.training.planning.placements import (
    GATHERED,
    WHOLE,
    Choice,
    Division,
    Fact,
    How,
    Length,
    OwnSize,
    Placement,
    Rows,
    Summand,
    Wanted,
    is_divided,
)

_DILATING = ("SpaceToBatchND", "BatchToSpaceND")
_EXTREMES = ("Max", "Min", "Prod", "All", "Any")


def choose(op: tf.Operation, facts: list[Fact], batch: Division, in_loop: bool) -> Choice | None:
    """None if the op must run whole."""
    kind = op.type
    if kind in op_kinds.STATELESS_DRAWS or kind in op_kinds.STATEFUL_DRAWS:
        return _draw(op, facts, batch)
    if kind in ("Shape", "ShapeN", "Size", "Rank"):
        return _size(op, facts)
    if kind == "Assert":
        return Choice([WHOLE, *map(_shown, facts[1:])], [])
    if kind == "StringFormat" and all(
        x.type in ("PrintV2", "Assert") for x in op.outputs[0].consumers()
    ):
        return Choice(list(map(_shown, facts)), [WHOLE], How.OWN_VALUES)
    if marks.is_whole(op):
        return Choice([WHOLE], [GATHERED], How.IDENTITY)
    if kind == "IdentityN":
        held = [_passed_on(fact.placement) for fact in facts]
        return Choice(list(held), held)
    return (
        containers.choose(op, facts)
        or _on_summands(op, facts, in_loop)
        or (reshapes.choose(op, facts) if kind == "Reshape" else None)
        or (reshapes.between_space_and_batch(op, facts) if kind in _DILATING else None)
        or (_sum_of_broadcast(op, facts) if kind == "Sum" else None)
        or (_gradient_of_batch_gather(op, facts) if kind == "UnsortedSegmentSum" else None)
        or _along_a_label(op, facts)
    )


def marked(op: tf.Operation, mark: str, facts: list[Fact]) -> Choice | None:
    """For a call of one of the functions in `marks`."""
    rows = facts[0].placement
    if not isinstance(rows, Rows):
        return None
    if mark == marks.REPLICA_MEAN:
        return Choice([rows], [rows]) if rows.axis == 0 else None
    if rows.axis not in (sizes.integers(facts[1].value) or ()):
        return None
    return Choice([rows, WHOLE], [Summand(rows.division, is_linear=False)], How.MOMENTS)


def on_own_rows(op: tf.Operation, mark: marks.OwnRows, facts: list[Fact]) -> Choice | None:
    """For a call that `marks.on_own_rows` has made."""
    rows = facts[0].placement
    if not isinstance(rows, Rows) or rows.axis or rows.blocks > 1:
        return None
    wanted: list[Wanted] = [rows if i < mark.inputs else WHOLE for i in range(len(facts))]
    return Choice(wanted, [rows if mark.gives_rows else WHOLE] * len(op.outputs), How.OWN_CODE)


def from_one_replica(op: tf.Operation, batch: Division) -> Choice:
    """Python code may give each replica other numbers, so all take those of the first."""
    outputs: list[Placement] = [
        GATHERED if x.dtype == tf.string else Summand(batch) for x in op.outputs
    ]
    return Choice([WHOLE] * len(op.inputs), outputs, How.FROM_ONE_REPLICA)


def _shown(fact: Fact) -> Wanted:
    """A message shows this replica's rows."""
    return None if isinstance(fact.placement, Rows) else WHOLE


def _passed_on(placement: Placement) -> Placement:
    return WHOLE if isinstance(placement, Summand) and not placement.is_linear else placement


def _size(op: tf.Operation, facts: list[Fact]) -> Choice:
    wanted = [None if _passed_on(fact.placement) is fact.placement else WHOLE for fact in facts]
    has_rows = any(isinstance(fact.placement, Rows) for fact in facts)
    how = How.SHAPE if has_rows and op.type != "Rank" else How.COPY
    return Choice(list(wanted), [WHOLE] * len(op.outputs), how)


def _draw(op: tf.Operation, facts: list[Fact], batch: Division) -> Choice | None:
    """A replica takes its rows of the draw that one device would make."""
    shape = sizes.entries(facts[0].value) or []
    if shape and isinstance(shape[0], int) and shape[0] == batch.multiple:
        shape[0] = Length(batch, None)  # Either way is exact, and this one is likely less work.
    found = [Rows(axis, size) for axis, size in enumerate(shape) if isinstance(size, Length)]
    if not found:
        return None
    rows = found[0]
    wholes: list[Wanted] = [WHOLE] * len(facts)
    if op.type in op_kinds.STATEFUL_DRAWS and "dropout" in op.name.lower():
        # Stock's stream cannot be matched, so a whole mask would only cost more.
        return Choice([OwnSize(rows.axis, rows.division), *wholes[1:]], [rows], How.OWN_STREAM)
    is_counted = op.type in ("StatelessRandomUniformV2", "StatelessRandomNormalV2")
    if is_counted and rows.axis == 0:
        return Choice(wholes, [rows], How.OWN_PART_OF_DRAW)
    return Choice(wholes, [rows], How.WHOLE_THEN_CUT)


def _on_summands(op: tf.Operation, facts: list[Fact], in_loop: bool) -> Choice | None:
    """A linear op runs before the sum, so that one exchange serves all that is added up."""
    summands = [fact.placement for fact in facts if isinstance(fact.placement, Summand)]
    if not summands or not summands[0].is_linear:
        return None
    summand, kind = summands[0], op.type
    if kind in ("ZerosLike", "OnesLike"):
        return Choice([None], [WHOLE])
    linear = op_kinds.LINEAR | (op_kinds.LINEAR_IN_LOOPS if in_loop else {})
    if kind == "ConcatV2":
        places = tuple(range(len(facts) - 1))
    elif kind in linear:
        places = linear[kind] or tuple(range(len(facts)))
    else:
        return None
    if kind == "Cast" and not (op.inputs[0].dtype.is_floating and op.outputs[0].dtype.is_floating):
        return None
    held = [facts[place].placement for place in places]
    if summand not in held:
        return None
    # In a loop, a whole term is what the sum starts from, and one replica takes it.
    if not all(each == summand or (in_loop and not is_divided(each)) for each in held):
        return None
    return Choice([summand if i in places else WHOLE for i in range(len(facts))], [summand])


def _sum_of_broadcast(op: tf.Operation, facts: list[Fact]) -> Choice | None:
    """The gradient of a broadcast, which sums along axes that are found as it runs."""
    rows, summed = facts[0].placement, facts[1].value
    if not isinstance(rows, Rows) or not isinstance(summed, sizes.BroadcastAxes):
        return None
    is_reshaped = all(user.type == "Reshape" for user in op.outputs[0].consumers())
    if not is_reshaped and not op.get_attr("keep_dims"):
        return None
    size = summed.own[rows.axis] if rows.axis < len(summed.own) else rows.length
    if size == 1:
        return Choice([rows, WHOLE], [Summand(rows.division)])
    if isinstance(size, int) or (isinstance(size, Length) and size.division is rows.division):
        if op.get_attr("keep_dims") or op.outputs[0].shape.rank is None:
            return Choice([rows, WHOLE], [rows], How.KEEPING_AXES)
        return Choice([rows, WHOLE], [rows]) if rows.axis == 0 else None
    return None


def _gradient_of_batch_gather(op: tf.Operation, facts: list[Fact]) -> Choice | None:
    """As of `take_along_axis`. TensorFlow has added to each index the offset of its own row."""
    rows, (count,) = facts[1].placement, sizes.entries(facts[2].value) or [None]
    adding = op.inputs[1].op.inputs[0].op if op.inputs[1].op.type == "Reshape" else op
    has_offsets = adding.type == "AddV2" and "gradient_tape" in adding.name
    if not has_offsets or not isinstance(rows, Rows) or not isinstance(count, Length):
        return None
    if rows.axis or rows.blocks > 1 or count.division is not rows.division:
        return None
    return Choice([rows, rows, OwnSize(0, rows.division)], [Rows(0, count)], How.OWN_SEGMENTS)


def _along_a_label(op: tf.Operation, facts: list[Fact]) -> Choice | None:
    found = axes.axes_of(op, facts)
    if found is None:
        return None
    given = [*found.inputs, *[()] * (len(facts) - len(found.inputs))]
    options = []
    for tensor, fact, labels in zip(op.inputs, facts, given, strict=True):
        if isinstance(labels, ShapeArgument):
            pairs = zip(labels.labels, sizes.entries(fact.value) or (), strict=False)
            options += [(0, label, Rows(0, x)) for label, x in pairs if isinstance(x, Length)]
        elif isinstance(rows := fact.placement, Rows) and rows.axis < len(labels):
            options.append((_rough_size(tensor), labels[rows.axis], rows))
    options = [option for option in options if option[1] is not None]
    if not options:
        return None
    _, label, chosen = max(options, key=lambda option: option[0])  # The largest stays where it is.

    def wanted(tensor: tf.Tensor, fact: Fact, labels: Labels | ShapeArgument) -> Wanted:
        if isinstance(labels, ShapeArgument):
            has_it = label in labels.labels
            return OwnSize(labels.labels.index(label), chosen.division) if has_it else WHOLE
        if label not in labels:
            return WHOLE
        axis = labels.index(label)
        is_broadcast = tensor.shape.rank is not None and tensor.shape[axis] == 1
        return WHOLE if is_broadcast and not isinstance(fact.placement, Rows) else chosen.on(axis)

    def placed(labels: Labels | None) -> Placement:
        if labels is None:
            return WHOLE
        if label in labels:
            return chosen.on(labels.index(label))
        return Summand(chosen.division, is_linear=op.type not in _EXTREMES)

    choice = Choice(list(map(wanted, op.inputs, facts, given)), list(map(placed, found.outputs)))
    if isinstance(choice.outputs[0], Summand) and op.type in _EXTREMES:
        choice.how = How.EXTREME
    elif isinstance(choice.outputs[0], Summand) and op.type == "Mean":
        choice.how = How.MEAN
        return choice if op.outputs[0].dtype.is_floating else None
    elif op.type in ("EnsureShape", "PlaceholderWithDefault"):
        choice.how = How.LOOSE_SHAPE
    return choice


def _rough_size(tensor: tf.Tensor) -> int:
    """To compare by. A size that is unknown, as that of the rows is, counts as 32."""
    return math.prod(size or 32 for size in tensor.shape) if tensor.shape.rank else 1
