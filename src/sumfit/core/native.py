"""SciPy's BLAS and LAPACK, called without the interpreter lock.

SciPy's Python wrappers keep that lock, so one thread's solve would stall every other. The same
routines are exported for Cython, and ctypes lets go of the lock while it calls them.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from scipy.linalg import cython_blas, cython_lapack

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@cache
def _routine(name: str, arity: int) -> Callable[..., None]:
    capsule = (cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__)[name]
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arity)(
        _address_of(capsule, _name_of(capsule))
    )


def call(name: str, dtype: DTypeLike, *arguments: Any) -> None:
    """Call a routine with Fortran's own arguments. Arrays are passed as their first address."""
    dtype = np.dtype(dtype)
    prefix, real = {"f": ("s", ctypes.c_float), "d": ("d", ctypes.c_double)}[dtype.char]

    def pointer(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if value.dtype not in (dtype, np.intc) or not value.flags.c_contiguous:
                raise TypeError(f"{name} needs contiguous {dtype} arrays")
            return value.ctypes.data
        if isinstance(value, bytes):
            return value
        return ctypes.byref(real(value) if isinstance(value, float) else ctypes.c_int(value))

    _routine(prefix + name, len(arguments))(*map(pointer, arguments))
