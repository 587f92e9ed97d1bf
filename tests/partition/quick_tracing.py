"""Cutting what TensorFlow spends on each small graph. The graphs themselves stay the same."""

import contextlib
import functools
from unittest import mock

import tensorflow as tf
from tensorflow.python.framework import auto_control_deps, op_def_library, ops, tensor_util


@contextlib.contextmanager
def quick_tracing():
    """Opens a context in which building an op takes less time."""
    with (
        _wrapped(tensor_util, "make_tensor_proto", _remembering_small_constants),
        _wrapped(op_def_library, "_SatisfiesTypeConstraint", _wording_only_failures),
        _wrapped(auto_control_deps, "_get_resource_inputs", _skipping_ops_without_state),
        _wrapped(ops, "_create_c_op", _without_traceback),
    ):
        yield


@contextlib.contextmanager
def unoptimised():
    """Opens a context without Grappler, which takes longer over small graphs than all else."""
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


def _wrapped(module, name, wrap):
    return mock.patch.object(module, name, wrap(getattr(module, name)))


def _without_traceback(create_op):
    return functools.partial(create_op, extract_traceback=False)


def _remembering_small_constants(make_proto):
    protos = {}

    def remembering(value, *args, **options):
        entries = value if isinstance(value, (list, tuple)) else [value]
        if len(entries) > 8 or not all(type(x) in (int, float, bool) for x in entries):
            return make_proto(value, *args, **options)
        key = repr((value, args, options))
        if key not in protos:
            protos[key] = make_proto(value, *args, **options)
        return protos[key]

    return remembering


def _wording_only_failures(require_allowed):
    def require(dtype, attribute, param_name):
        if tf.as_dtype(dtype).as_datatype_enum not in attribute.allowed_values.list.type:
            require_allowed(dtype, attribute, param_name)

    return require


def _skipping_ops_without_state(resources_of):
    def resources(op):
        has_state = any(x.dtype is tf.resource or x.dtype is tf.variant for x in op.inputs)
        return resources_of(op) if has_state else ()

    return resources
