"""Runs steps one at a time for a user's loop: `function` and the `*_on_batch` methods."""

import enum
import threading
import zlib
from collections.abc import Callable, Hashable

import tensorflow as tf

from strategy_utils._compat.types import Nest, Spec, Strategy
from strategy_utils._patches.eager_context import outside_scope
from strategy_utils.data import batches, hashes
from strategy_utils.errors import UsageError
from strategy_utils.logs import log
from strategy_utils.runtime import micro_batch_size
from strategy_utils.runtime.collectives import InstanceKeys
from strategy_utils.runtime.jobs import job_of
from strategy_utils.runtime.tpu import is_tpu
from strategy_utils.training.loop import naming_bad_input
from strategy_utils.training.runners.step_call import StepCall, common_rows

_MANY_TRACES = 8


class _Built(enum.IntEnum):
    """How much a task has already built for a call."""

    NOTHING = 0
    OTHER_SHAPES = 1
    THIS_CALL = 2


class SingleSteps:
    """The calls of one step. Before each, the tasks compare arguments and state in one exchange."""

    def __init__(self, name: str, strategy: Strategy, relaxes: bool, mismatch: str) -> None:
        """Creates an empty cache of traces.

        Args:
            relaxes: Whether a size that has changed once is left open from then on.
            mismatch: The refusal of arguments that differ, with `{other}` and `{chief}` in it.
        """
        self._name, self._job, self._mismatch = name, job_of(strategy), mismatch
        self._strategy = strategy
        self._on_tpu = is_tpu(strategy)  # A TPU needs a trace for each shape.
        self._relaxes = relaxes and not self._on_tpu
        self._calls: dict[Hashable, list[StepCall]] = {}
        self._turn, self._traces = threading.RLock(), 0

    def run(
        self,
        layout: str,
        batch: batches.Batch,
        build: Callable[[Spec], StepCall],
        signature: Spec = None,
    ) -> Nest:
        """Runs the step on the batch. Every task calls it.

        Args:
            layout: All that decides the trace, but for the sizes and types of the batch's tensors.
            build: Returns a call for batches that fit a spec.
            signature: The spec to trace for, if the user has given one.
        """
        with (
            self._turn,
            outside_scope(),
            self._job.health.guard(self._name),
            naming_bad_input(),
            micro_batch_size.named_if_memory_runs_out(self._strategy),
        ):
            modes = tf.config.functions_run_eagerly(), micro_batch_size.of(self._strategy)
            spec = batches.spec_of(batch)
            calls = self._calls.setdefault((layout, common_rows(batch) > 0, modes), [])
            calls[:] = [c for c in calls if c.is_current]
            call = next((c for c in calls if batches.fits(spec, c.spec)), None)
            built = _Built.THIS_CALL if call else _Built(bool(calls))
            built, is_state_same = self._agree(layout, batch, call, built)
            if built is _Built.NOTHING:
                calls.clear()
            if call is None or built is not _Built.THIS_CALL:
                if signature is not None and not self._on_tpu:
                    spec = signature
                elif calls and self._relaxes and micro_batch_size.AUTO not in modes:
                    spec = batches.common_spec(spec, calls[-1].spec)
                calls.append(call := build(spec))
                self._count_trace()
            if not is_state_same:
                call.state.take_chiefs(self._name)
            return call(batch)

    def _agree(
        self, layout: str, batch: batches.Batch, call: StepCall | None, built: _Built
    ) -> tuple[_Built, bool]:
        """Returns the least that any task has built, and whether all have the same state."""
        context = self._job.context
        if context.size == 1:
            return built, True
        arguments = [zlib.crc32(layout.encode()), hashes.of_values(batch)]
        report = [arguments, built, call and call.state.digest(), InstanceKeys.unused]
        reports = self._job.communicator.all_gather_object(self._name, report)
        digests, levels, states, keys = zip(*reports, strict=True)
        for rank, other in enumerate(digests):
            if other != digests[0]:
                names = {"other": context.name(rank), "chief": context.name(0)}
                raise UsageError(self._mismatch.format(**names))
        InstanceKeys.unused = max(keys)
        return _Built(min(levels)), None not in states and len(set(states)) == 1

    def _count_trace(self) -> None:
        self._traces += 1
        if self._traces == _MANY_TRACES:
            log.warning(
                "%s has been traced %d times, and each trace is slow. Pass a number that changes "
                "as a tensor, and for shapes that change use reduce_retracing=True.",
                self._name,
                _MANY_TRACES,
            )
