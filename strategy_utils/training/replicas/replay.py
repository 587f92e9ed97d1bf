"""Building one replica's part of a traced step, op by op, as its plan says."""

import contextlib
import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from strategy_utils._compat import graphs
from strategy_utils.training.planning.graph_plan import GraphPlan
from strategy_utils.training.planning.placements import Choice, How, needs_exchange
from strategy_utils.training.planning.rounds import in_rounds
from strategy_utils.training.replicas import local_ops
from strategy_utils.training.replicas.buckets import Buckets
from strategy_utils.training.replicas.held import Held, Peers


class Replay:
    """Of one graph, into the current one.

    Attributes:
        effects: The ops that it has made which must run, whatever uses their outputs.
    """

    def __init__(self, plan: GraphPlan, peers: Peers, is_one_task: bool) -> None:
        self.effects: list[tf.Operation] = []
        self._plan, self._peers, self._is_one_task = plan, peers, is_one_task
        self._held: dict[int, Held] = {}
        self._made: dict[tf.Operation, list[tf.Operation]] = {}
        self._buckets = Buckets(peers)
        self._exchanged = plan.exchanged_here()

    def run(self, given: Sequence[Held]) -> list[tf.Tensor]:
        """The graph's outputs for these inputs."""
        plan = self._plan
        graphs.adopt_functions(plan.graph)
        self._keep(plan.inputs, given)
        for ops in in_rounds(plan):
            for op in ops:
                self._run(op, self._peers)
            self._buckets.finish()
        wanted = zip(plan.outputs, plan.results, strict=True)
        results = [self._peers.brought(self._held[id(x)], placement) for x, placement in wanted]
        watching = (
            self._peers if self._is_one_task else dataclasses.replace(self._peers, is_alone=True)
        )
        for op, choice in plan.choices.items():
            if op in plan.observers:
                inputs = zip(op.inputs, choice.inputs, strict=True)
                held = [(self._held[id(x)], wanted) for x, wanted in inputs]
                watching.exchange(
                    [x for x, wanted in held if needs_exchange(x.fact.placement, wanted)]
                )
                self._run(op, watching)
        return results

    def _keep(self, traced: Sequence[tf.Tensor], found: Sequence[Held]) -> None:
        for tensor, held in zip(traced, found, strict=True):
            self._held[id(tensor)] = held
            if id(tensor) in self._exchanged:
                self._buckets.add(held, tensor.shape.num_elements() or 0)

    def _run(self, op: tf.Operation, peers: Peers) -> None:
        plan, choice = self._plan, self._plan.choices[op]
        given = [self._held[id(x)] for x in op.inputs]
        inputs = list(map(peers.brought, given, choice.inputs))
        facts = [plan.fact(x) for x in op.inputs]
        site = local_ops.Site(op, inputs, facts, list(map(plan.fact, op.outputs)), peers)
        with contextlib.ExitStack() as stack:
            if before := [made for each in op.control_inputs for made in self._made.get(each, ())]:
                stack.enter_context(tf.control_dependencies(before))
            if op.device:
                stack.enter_context(tf.device(op.device))
            found, self._made[op] = self._outputs(site, choice, given)
        if graphs.is_stateful(op):
            self.effects += self._made[op]
        for held in found:
            if tf.is_symbolic_tensor(held.own) and not held.own.shape.is_fully_defined():
                held.own.set_shape(peers.shape_of(held.traced, held.fact.placement))
        self._keep(op.outputs, found)

    def _outputs(
        self, site: local_ops.Site, choice: Choice, given: list[Held]
    ) -> tuple[list[Held], list[tf.Operation]]:
        """The op's outputs, and the ops that a control dependency on it waits for."""
        if choice.how is How.COPY:
            made = graphs.copy_op(site.op, site.inputs)
            return site.held(made.outputs), [made]
        if choice.how is How.CALL:
            (body,) = choice.bodies
            # An input that is taken as it is keeps what has been gathered of it.
            arguments = [
                held if wanted is None else Held(x, body.fact(x), own)
                for held, wanted, x, own in zip(
                    given, choice.inputs, body.inputs, site.inputs, strict=True
                )
            ]
            inner = Replay(body, site.peers, self._is_one_task)
            return site.held(inner.run(arguments)), inner.effects
        if choice.how is How.COMPILED_CALL:
            compiled = tf.function(
                lambda: [*self._within(choice.bodies[0], site.inputs, site.peers), tf.constant(0)],
                jit_compile=True,
                autograph=False,
            )
            *outputs, done = compiled()
            return site.held(outputs), [done.op]
        if choice.how in (How.BRANCH, How.LOOP):
            run = self._branch if choice.how is How.BRANCH else self._loop
            outputs, made = run(site, choice.bodies)
            return site.held(outputs), [made]
        found = local_ops.RUN[choice.how](site)
        return found, [held.own.op for held in found]

    def _within(
        self, body: GraphPlan, inputs: Sequence[tf.Tensor], peers: Peers
    ) -> list[tf.Tensor]:
        given = [Held(x, body.fact(x), own) for x, own in zip(body.inputs, inputs, strict=True)]
        return Replay(body, peers, self._is_one_task).run(given)

    def _branch(
        self, site: local_ops.Site, bodies: list[GraphPlan]
    ) -> tuple[list[tf.Tensor], tf.Operation]:
        chooser, *inputs = site.inputs
        branches = [
            lambda body=body: [*self._within(body, inputs, site.peers), tf.constant(0)]
            for body in bodies
        ]
        if site.op.type.endswith("If"):
            *outputs, done = tf.cond(chooser, *branches)
        else:
            *outputs, done = tf.switch_case(chooser, branches)
        return outputs, done.op

    def _loop(
        self, site: local_ops.Site, bodies: list[GraphPlan]
    ) -> tuple[list[tf.Tensor], tf.Operation]:
        condition, body = bodies
        pairs = enumerate(zip(body.inputs, body.outputs, strict=True))
        changing = [place for place, pair in pairs if not graphs.is_passed_through(*pair)]
        shapes = [site.peers.shape_of(body.inputs[i], site.made[i].placement) for i in changing]

        def merged(variables: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            now = dict(zip(changing, variables, strict=True))
            return [now.get(place, fixed) for place, fixed in enumerate(site.inputs)]

        def selected(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            chosen = [tf.identity(tensors[place]) for place in changing]
            for tensor, shape in zip(chosen, shapes, strict=True):
                tensor.set_shape(shape)
            return chosen

        last = tf.while_loop(
            lambda *variables: self._within(condition, merged(variables), site.peers)[0],
            lambda *variables: selected(self._within(body, merged(variables), site.peers)),
            selected(site.inputs),
            shapes,
            parallel_iterations=site.op.get_attr("parallel_iterations"),
        )
        return merged(last), last[0].op
