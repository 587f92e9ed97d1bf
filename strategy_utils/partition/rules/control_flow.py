"""Dividing a branch, a loop or a call that is not inlined, by dividing its functions."""

import dataclasses
import functools
from collections.abc import Sequence

import tensorflow as tf

from strategy_utils._compat import graphs
from strategy_utils.errors import unsupported
from strategy_utils.partition import sizes
from strategy_utils.partition.effects import STATEFUL_DRAWS, draws_in_a_loop, effects_of
from strategy_utils.partition.placements import (
    EMPTY,
    GATHERED,
    REPLICATE,
    ByBranch,
    CannotDivide,
    Partial,
    Placement,
    Selector,
    Shard,
    TensorInfo,
    are_alike,
    common_placement,
    is_divided,
    is_linear_partial,
    needs_combining,
    same_cut,
)
from strategy_utils.partition.plan import LocalOp, OpPlan, Plan
from strategy_utils.partition.program import BRANCHES, CALLS, LOOPS, Program, names_a_device
from strategy_utils.partition.row_range import checked, checked_conditions, with_static_shape
from strategy_utils.partition.rules import once
from strategy_utils.partition.rules.containers import in_place_of
from strategy_utils.partition.rules.draws import STATELESS_DRAWS
from strategy_utils.partition.rules.registry import Node, Scope, rule, touches_container

# XLA lays a draw out otherwise, and cannot read unset elements whose size is left open. It also
# drops the plan's checks, which cannot be brought out of a branch or a loop.
_WHOLE_UNDER_XLA = (*STATEFUL_DRAWS, *STATELESS_DRAWS, "TensorListReserve", *BRANCHES, *LOOPS)


def _is_worth_dividing(node: Node) -> bool:
    if touches_container(node.op) and not node.planner.divides_lists:
        return False
    return node.scope.divides and any(is_divided(info.placement) for info in node.infos)


def _inner_scope(node: Node, divides: bool) -> Scope:
    in_loop = node.scope.in_loop or node.op.type in LOOPS
    return dataclasses.replace(node.scope, always_runs=False, in_loop=in_loop, divides=divides)


def _made_whole(info: TensorInfo) -> TensorInfo:
    return TensorInfo(GATHERED) if is_divided(info.placement) else info


@rule(CALLS)
def call(node: Node) -> OpPlan | None:
    """A function for XLA or cuDNN is divided if each replica can run it by itself."""
    op = node.op
    if once.has_shared_effect(node):
        return _once(node)
    if not _is_worth_dividing(node):
        return None
    given = [_made_whole(x) if isinstance(x.placement, Partial) else x for x in node.infos]
    (function,) = node.planner.bodies_of(op)
    body = node.planner.plan(function, given, _inner_scope(node, divides=True))
    results = [_made_whole(x) if needs_combining(x.placement) else x for x in body.output_infos()]
    body.set_results([info.placement for info in results])
    plan = _plan_of(given, results, [body])
    if graphs.needs_xla(op):  # As Keras's grouped convolutions do.
        needs_whole = any(x.type in _WHOLE_UNDER_XLA for x, _ in body.all_ops())
        plan.lowering = functools.partial(_compiled, body)
        return None if needs_whole or body.communicates() else plan
    # TensorFlow may swap the function for cuDNN's, so it must run as it is, on the replica's rows.
    is_fixed = any(
        isinstance(info.placement, Shard) and x.shape.rank and x.shape[info.placement.axis]
        for x, info in zip(function.inputs, given, strict=True)
    )
    if is_fixed or body.communicates() or body.depends_on_position():
        raise CannotDivide(f"{op.name} takes only whole batches")
    return plan


def _compiled(body: Plan, local: LocalOp) -> list[tf.Tensor]:
    """Runs the replica's part under XLA. That drops assertions, so the plan's are made outside."""

    def run() -> list[tf.Tensor]:
        outputs = local.replay(body, local.inputs)
        return [*outputs, tf.reduce_all([True, *checked_conditions(graphs.current_graph())])]

    *outputs, holds = tf.function(run, jit_compile=True, autograph=False)()
    local.made.append(holds.op)
    message = (
        f"{local.op.name} cannot be divided for these inputs. To see why, run that function once "
        "without jit_compile."
    )
    return checked(outputs, holds, message)


def _plan_of(given: list[TensorInfo], results: list[TensorInfo], bodies: list[Plan]) -> OpPlan:
    inputs, outputs = ([info.placement for info in infos] for infos in (given, results))
    return OpPlan(inputs, outputs, bodies=bodies, values=[info.value for info in results])


@rule(BRANCHES)
def branch(node: Node) -> OpPlan | None:
    """All replicas take the same branch, so each branch is divided as a program of its own."""
    op, divides = node.op, _is_worth_dividing(node)
    if not divides and not _needs_a_plan(node):
        return None
    given = [_made_whole(node.infos[0])]
    for info in node.infos[1:]:  # Outside a loop, sums are best made beside those that are due.
        stays = not isinstance(info.placement, Partial) or (
            node.scope.in_loop and is_linear_partial(info.placement)
        )
        given.append(info if divides and stays else _made_whole(info))
    selector, scope = _selector_of(node), _inner_scope(node, divides)
    bodies = [
        node.planner.plan(body, [_in_branch(info, selector, number) for info in given[1:]], scope)
        for number, body in enumerate(node.planner.bodies_of(op))
    ]
    results = [_of_any_branch(selector, bodies, index) for index in range(len(op.outputs))]
    if not divides:
        results = list(map(_made_whole, results))
    for body in bodies:
        wanted = [None if isinstance(x.placement, ByBranch) else x.placement for x in results]
        body.set_results([*wanted, *[None] * (len(body.program.outputs) - len(wanted))])

    def lower(local: LocalOp) -> list[tf.Tensor]:
        chooser, *inputs = local.inputs
        branches = [
            lambda body=body: [*local.replay(body, inputs)[: len(results)], tf.constant(0)]
            for body in bodies
        ]
        is_cond = op.type.endswith("If")
        *outputs, done = (
            tf.cond(chooser, *branches) if is_cond else tf.switch_case(chooser, branches)
        )
        local.made.append(done.op)
        return outputs

    return dataclasses.replace(_plan_of(given, results, bodies), lowering=lower)


def _needs_a_plan(node: Node) -> bool:
    """Tells whether the op's functions must be rebuilt for each replica, even if not divided."""
    return once.has_shared_effect(node) or names_a_device(node.op) or draws_in_a_loop(node.op)


def _selector_of(node: Node) -> Selector:
    value, *_ = sizes.entries(node.infos[0].value) or [None]
    is_known = isinstance(value, sizes.Symbol) or sizes.are_equal(value, value)
    count = len(node.planner.bodies_of(node.op))
    return Selector(value if is_known else None, node.op.type.endswith("If"), count)


def _in_branch(info: TensorInfo, selector: Selector, number: int) -> TensorInfo:
    """An optional holds what branch `number` put in, if the same scalar chooses this branch."""
    held = info.placement
    if isinstance(held, ByBranch) and held.selector == selector and selector.value is not None:
        return held.contents[number]
    return info


def _of_any_branch(selector: Selector, bodies: list[Plan], index: int) -> TensorInfo:
    """Returns what is true of one output, whichever branch gives it."""
    tensors = [body.program.outputs[index] for body in bodies]
    infos = [body.info(x) for body, x in zip(bodies, tensors, strict=True)]
    filled = [info for info in infos if info.placement != EMPTY]
    for empty in (info for info in infos if info.placement == EMPTY):
        filled = [in_place_of(empty, info) for info in filled]
    filled = filled or infos
    placements = [info.placement for info in filled]
    if all(info == filled[0] for info in filled) and not needs_combining(placements[0]):
        return filled[0]
    if any(x.op.type == "OptionalFromValue" for x in map(graphs.without_identities, tensors)):
        return TensorInfo(ByBranch(selector, tuple(infos)))
    common = next(filter(is_divided, placements), GATHERED)
    pairs = zip(tensors, (info.placement for info in infos), strict=True)
    if needs_combining(common) or not all(
        x == EMPTY or are_alike(x, common) or _fits(t, x, common) for t, x in pairs
    ):
        return TensorInfo(GATHERED)
    return TensorInfo(
        functools.reduce(common_placement, (x for x in placements if same_cut(x, common)), common)
    )


def _fits(tensor: tf.Tensor, held: Placement, wanted: Placement) -> bool:
    """Tells whether a whole tensor is known to take a placement with no exchange."""
    if is_divided(held) or tensor.dtype == tf.variant:
        return False
    if isinstance(wanted, Shard):
        has_axis = (tensor.shape.rank or 0) > wanted.axis
        return has_axis and sizes.are_equal(tensor.shape[wanted.axis], wanted.length)
    return is_linear_partial(wanted)


@rule(LOOPS)
def loop(node: Node) -> OpPlan | None:
    """Each variable keeps one placement in every pass, and no pass may need an exchange.

    TensorFlow matches collectives by their loop's name too, and each replica's loop has another.
    """
    if _is_worth_dividing(node) and (plan := _plan_loop(node, divides=True)):
        return plan
    if not _needs_a_plan(node):
        return None
    return _plan_loop(node, divides=False) or _once(node)


def _once(node: Node) -> OpPlan:
    """Returns the plan in which one replica runs a loop or a call, or refuses one that cannot."""
    for effect in effects_of(node.op):
        if effect.writes and not all(once.is_shared_state(node, x) for x in effect.handles):
            raise unsupported(
                f"The loop or function {node.op.name} uses a result of Python or of a table that "
                f"the step changes, so only one replica can run it. But it also writes a variable "
                f"(in {effect.op.name}), of which each replica has its own. Move either out of it."
            )
    return once.once_in_process(node)


def _plan_loop(node: Node, divides: bool) -> OpPlan | None:
    """Plans the body again and again, until no variable's placement changes."""
    functions, scope = node.planner.bodies_of(node.op), _inner_scope(node, divides)
    condition, body = functions
    carried = [
        info if divides and not isinstance(info.placement, Partial) else _made_whole(info)
        for info in node.infos
    ]
    for place, start in enumerate(node.op.inputs):  # An integer seldom keeps its first value.
        if start.dtype.is_integer and not _is_constant(body, place):
            carried[place] = TensorInfo(carried[place].placement)
    made_whole: set[int] = set()
    for fills_lists in (False, True):  # The elements decide what a list holds, once they settle.
        before = None
        while carried != before:
            plans = [node.planner.plan(function, carried, scope) for function in functions]
            exchanged = {id(x.tensor) for plan in plans for x in plan.exchanges()}
            before, carried = carried, list(carried)
            for place, (old, new) in enumerate(zip(before, plans[1].output_infos(), strict=True)):
                if _is_constant(body, place):  # It is gathered once, and not in every pass.
                    if {id(body.inputs[place]), id(condition.inputs[place])} & exchanged:
                        carried[place] = TensorInfo(GATHERED)
                elif old.placement == EMPTY:
                    carried[place] = in_place_of(old, new) if fills_lists else old
                else:
                    carried[place] = _for_next_pass(node, place, old, new, made_whole)
    plans[0].set_results([REPLICATE])
    plans[1].set_results([info.placement for info in carried])
    if any(plan.communicates() for plan in plans):
        return None
    plan = _plan_of(carried, carried, plans)
    return dataclasses.replace(plan, lowering=functools.partial(_lower_loop, plan))


def _is_constant(body: Program, place: int) -> bool:
    return graphs.without_identities(body.outputs[place]) is body.inputs[place]


def _for_next_pass(
    node: Node, place: int, old: TensorInfo, new: TensorInfo, made_whole: set[int]
) -> TensorInfo:
    """Returns what a variable is held as, given that before and after a pass."""
    if same_cut(old.placement, new.placement):
        return TensorInfo(common_placement(old.placement, new.placement))
    if node.op.inputs[place].dtype == tf.variant or are_alike(old.placement, new.placement):
        return old if old == TensorInfo(old.placement, new.value) else TensorInfo(old.placement)
    _, body = node.planner.bodies_of(node.op)
    if _fits(body.outputs[place], new.placement, old.placement):
        return old
    # A gradient's loop has no choice, as it reads divided lists. Its cuts are checked as it runs.
    # Only there is the start known to have as many entries for each row as a pass gives.
    is_gradient = any(op.type == "TensorListPopBack" for op in body.graph.get_operations())
    reads_shards = is_gradient and any(
        x.dtype == tf.variant and is_divided(info.placement) and _is_kept_for_gradient(x)
        for x, info in zip(node.op.inputs, node.infos, strict=True)
    )
    start, wanted = node.op.inputs[place], new.placement
    has_axis = isinstance(wanted, Shard) and (start.shape.rank or 0) > wanted.axis
    may_fit = reads_shards and has_axis and start.shape[wanted.axis] is None  # type: ignore[union-attr]
    is_free = place not in made_whole and not is_divided(old.placement)
    if is_free and (may_fit or _fits(start, old.placement, wanted)):
        return TensorInfo(wanted)
    made_whole.add(place)
    return TensorInfo(GATHERED)


def _is_kept_for_gradient(container: tf.Tensor) -> bool:
    """Tells whether a list was filled by another loop, and perhaps handed on since."""
    sources = (*LOOPS, "Placeholder", "TensorListPopBack", "OptionalGetValue")
    return graphs.without_identities(container).op.type in sources


def _lower_loop(plan: OpPlan, local: LocalOp) -> list[tf.Tensor]:
    condition, body = plan.bodies
    changing = [i for i in range(len(local.inputs)) if not _is_constant(body.program, i)]
    shapes = [local.mesh.local_shape(body.program.inputs[i], plan.outputs[i]) for i in changing]

    def merged(variables: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        now = dict(zip(changing, variables, strict=True))
        return [now.get(place, constant) for place, constant in enumerate(local.inputs)]

    def selected(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return list(map(with_static_shape, (tf.identity(tensors[i]) for i in changing), shapes))

    last = tf.while_loop(
        lambda *variables: local.replay(condition, merged(variables))[0],
        lambda *variables: selected(local.replay(body, merged(variables))),
        selected(local.inputs),
        shapes,
        parallel_iterations=(
            1 if draws_in_a_loop(local.op) else local.op.get_attr("parallel_iterations")
        ),
    )
    local.made.append(last[0].op)
    return merged(last)
