"""The decorators through which all code is compiled.

Compiled code allocates nothing: callers pass in every buffer. That lets numba leave out
reference counting, which shortens both compiling and the calls between kernels.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic, overload

from sparkml_ext._core.kernel_cache import keep_on_disk

# Compiled code has numba's types, not those of its annotations.
Compiled = Callable[..., Any]

_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Compiled) -> Compiled:
    """Compile a function that Python calls, and keep the machine code on disk."""
    compiled = numba.njit(nogil=True, **_OPTIONS)(function)
    keep_on_disk(compiled)
    return compiled


def helper(function: Compiled) -> Compiled:
    """Compile a function that only compiled code calls."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def generic(default: Compiled) -> Any:
    """A helper that is replaced for some named tuples, as by `functools.singledispatch`.

    The choice is made while compiling, so a kernel holds only the code for its own arguments.
    """
    versions: dict[type | None, Compiled] = {}

    def register(kind: type) -> Callable[[Compiled], Compiled]:
        return lambda version: versions.setdefault(kind, version)

    @overload(default, jit_options=_OPTIONS, strict=False)
    def choose(*types: Any) -> Compiled:
        return versions.get(getattr(types[0], "instance_class", None), default)

    default.register = register  # type: ignore[attr-defined]
    return default


def frozen(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    """A contiguous read-only view. numba would compile twice for writable and read-only input."""
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view


@intrinsic
def _prefetch(_context: Any, address: Any) -> Any:
    def generate(_target: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], signature)
        for_reading, keep_close, data = word(0), word(3), word(1)
        builder.call(
            function, [builder.inttoptr(arguments[0], pointer), for_reading, keep_close, data]
        )

    return numba.void(address), generate


@helper
def prefetch_row(matrix: np.ndarray, row: int, byte: int) -> None:
    """Ask the processor to start loading a byte of a row that will be read soon."""
    _prefetch(np.int64(matrix.ctypes.data) + row * matrix.strides[0] + byte)
