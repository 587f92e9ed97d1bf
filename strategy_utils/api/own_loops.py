"""The public `function`, which distributes the step of a custom training loop."""

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from strategy_utils._compat import distribute
from strategy_utils._compat import tensorflow as tf_compat
from strategy_utils._compat.types import Nest, Spec, Strategy
from strategy_utils._patches import undivided_updates
from strategy_utils.api.step_arguments import Arguments, ObjectNumbers, convert_to_specs
from strategy_utils.errors import UsageError
from strategy_utils.logs import log, unlogged_messages
from strategy_utils.runtime import replica
from strategy_utils.runtime.jobs import job_of
from strategy_utils.startup.one_machine import default_strategy
from strategy_utils.training import checks
from strategy_utils.training.function_step import FunctionStep
from strategy_utils.training.runners.selection import is_shared
from strategy_utils.training.runners.step_call import FunctionCall
from strategy_utils.training.single_steps import SingleSteps

_MISMATCH = (
    "The arguments of {other} are not those of {chief}. A step takes the global batch, the same "
    "on every worker, and divides it itself. Do not shard the data, and seed whatever draws the "
    "arguments: keras.utils.set_random_seed, and any generator or environment of your own."
)
_ENCLOSED = (
    "%s is called within a tf.function or a GradientTape, so it is not divided there. To divide "
    "it, put strategy_utils.function on the outermost step, which your Python loop calls."
)

_strategy: Strategy = None  # None where `function` is plain `tf.function`.


def run_under(strategy: Strategy) -> None:
    """Makes `function` use the strategy that `get_strategy` is about to return."""
    global _strategy
    _strategy = None if strategy is default_strategy() else strategy
    if is_shared(strategy) and distribute.replica_count(strategy) > 1:
        undivided_updates.warn_once(strategy)


def function(
    func: Callable[..., Any] | None = None,
    input_signature: Sequence[Spec] | None = None,
    autograph: bool = True,
    jit_compile: bool | None = None,
    reduce_retracing: bool = False,
    **others: Any,
) -> Any:
    """Replaces `tf.function` on a step, and divides each call among the strategy's replicas.

    Write the step as for one device: it returns, and leaves in every variable, what it would there.
    Tensors and arrays with a first axis are the global batch. Every worker passes the same
    arguments. It runs under the strategy that `get_strategy` last returned.

    Args:
      func: The step. Left out, a decorator is returned.
      input_signature: The specs of its arguments, as for `tf.function`.
      autograph: Whether Python's control flow on tensors is converted.
      jit_compile: Whether XLA compiles it.
      reduce_retracing: Whether one trace may serve several shapes.

    Raises:
      UsageError: For any other argument of `tf.function`.

    >>> @function
    ... def spread(x):
    ...     return tf.reduce_max(x) - tf.reduce_min(x)
    >>> float(spread(tf.constant([1.0, 4.0, 2.0])))
    3.0
    """
    if others:
        raise UsageError(
            f"strategy_utils.function does not take {', '.join(others)}. Of tf.function's "
            "arguments it takes input_signature, autograph, jit_compile and reduce_retracing."
        )
    options: dict[str, Any] = {"input_signature": input_signature, "autograph": autograph}
    options |= {"jit_compile": jit_compile, "reduce_retracing": reduce_retracing}
    return functools.partial(Function, **options) if func is None else Function(func, **options)


class Function:
    """A step decorated with `function`. Other attributes come from the plain `tf.function`."""

    autograph_info__ = None  # AutoGraph leaves it alone, as it does a `tf.function`.

    def __init__(self, step: Callable[..., Any], **options: Any) -> None:
        self._plain, self._options = tf.function(step, **options), options
        self._step = getattr(step, "python_function", step)
        self._name = f"{getattr(self._step, '__name__', type(step).__name__)}()"
        functools.update_wrapper(self, self._step, updated=())
        self._instance: weakref.ref[Any] | None = None
        self._methods: weakref.WeakKeyDictionary[Any, Function] = weakref.WeakKeyDictionary()
        self._steps: dict[Strategy, SingleSteps] = {}
        self._numbers = ObjectNumbers()

    def __get__(self, instance: Any, owner: type | None = None) -> "Function":
        """Returns the method of one instance, which has its own traces."""
        if instance is None or self._instance is not None:
            return self
        if instance not in self._methods:
            method = self._methods[instance] = Function(self._step, **self._options)
            method._plain = self._plain.__get__(instance, owner)
            method._instance = weakref.ref(instance)
        return self._methods[instance]

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves out the traces, so that `launch` can send a step to its tasks."""
        return functools.partial(Function, **self._options), (self._target(),)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._plain, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Nest:
        strategy = _strategy
        if strategy is None or replica.current():  # An enclosing step is divided as a whole.
            return self._plain(*args, **kwargs)
        if not tf.executing_eagerly() or tf_compat.is_taped():
            if is_shared(strategy) and unlogged_messages(self, [_ENCLOSED]):
                log.warning(_ENCLOSED, self._name)
            return self._plain(*args, **kwargs)
        checks.check_function_call(self._name, strategy)
        with job_of(strategy).communicator.failing_together():
            return self._run(strategy, args, kwargs)

    def _run(self, strategy: Strategy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Nest:
        options, signature = self._options, self._options["input_signature"]
        if signature is not None:
            bound = inspect.signature(self._target()).bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = convert_to_specs(signature, bound.args, self._name), {}
            signature = tf.nest.flatten(signature)
        arguments = Arguments(args, kwargs, self._numbers, self._name)
        batch = arguments.take_tensors()

        def call_step(tensors: list[Any]) -> Nest:
            args, kwargs = arguments.with_tensors(tensors)
            step = tf_compat.autograph(self._target()) if options["autograph"] else self._target()
            return step(*args, **kwargs)

        def build(spec: Spec) -> FunctionCall:
            step = FunctionStep(call_step, self._name, strategy, bool(options["jit_compile"]))
            with checks.naming_other_strategies(self._name):
                return FunctionCall(step, spec, batch)

        if strategy not in self._steps:
            mismatch = f"{self._name}: {_MISMATCH}"
            relaxes = options["reduce_retracing"]
            self._steps[strategy] = SingleSteps(self._name, strategy, relaxes, mismatch)
        return self._steps[strategy].run(arguments.layout, batch, build, signature)

    def _target(self) -> Callable[..., Any]:
        return self._step if self._instance is None else self._step.__get__(self._instance())
