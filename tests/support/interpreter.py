"""The CUDA back end on CPU tensors, under Triton's interpreter."""

import dataclasses

import torch
from triton.runtime import interpreter

from tokenloom_model.backends.cuda.launch import INTERPRETED
from tokenloom_model.backends.cuda.ops import CudaOps

assert INTERPRETED, "Triton was imported before conftest.py could set TRITON_INTERPRET"

DTYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16")}


def _call_helper(function, *arguments, **keywords):
    """The interpreter would patch the whole language again for each call."""
    if function not in _called:
        _called.add(function)
        return _patch_and_call(function, *arguments, **keywords)
    return function.rewrite()(*arguments, **keywords)


# Together these triple its speed. The overflow checks' results are read only in debug mode.
_called, _patch_and_call = set(), interpreter.InterpretedFunction.__call__
interpreter.InterpretedFunction.__call__ = _call_helper
_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)


def interpreted(precision="float32", cublas=False, rounds_to=""):
    return CudaOps(torch.device("cpu"), DTYPES[precision], cublas, rounds_to)
