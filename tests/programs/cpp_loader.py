"""Runs a SavedModel with the C++ loader that TF Serving uses, and never imports TensorFlow.

Usage: cpp_loader.py LIBRARIES MODEL FEEDS.npz ANSWERS.npz TENSOR...
"""

import ctypes
import sys
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p

import numpy as np

libraries, model, feeds_file, answers_file, *fetches = sys.argv[1:]
ctypes.CDLL(f"{libraries}/libtensorflow_framework.so.2", ctypes.RTLD_GLOBAL)
library = ctypes.CDLL(f"{libraries}/libtensorflow_cc.so.2")
CODES = {"float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int64": 9, "bool": 10}


class Output(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


def call(name, *arguments, returns=c_void_p):
    function = getattr(library, f"TF_{name}")
    function.restype = returns
    result = function(*arguments)
    return c_void_p(result) if returns is c_void_p else result


def check():
    if call("GetCode", status, returns=c_int):
        sys.exit(call("Message", status, returns=c_char_p).decode())


def outputs(names):
    pairs = (name.split(":") for name in names)
    found = [Output(call("GraphOperationByName", graph, op.encode()), int(i)) for op, i in pairs]
    return (Output * len(found))(*found)


def to_tensor(array):
    shape, size = (c_int64 * array.ndim)(*array.shape), c_size_t(array.nbytes)
    tensor = call("AllocateTensor", CODES[array.dtype.name], shape, array.ndim, size)
    ctypes.memmove(call("TensorData", tensor), array.tobytes(), array.nbytes)
    return tensor


def to_array(tensor):
    rank, code = (call(name, tensor, returns=c_int) for name in ("NumDims", "TensorType"))
    shape = [call("Dim", tensor, axis, returns=c_int64) for axis in range(rank)]
    size = call("TensorByteSize", tensor, returns=c_size_t)
    dtype = next(name for name in CODES if CODES[name] == code)
    return np.frombuffer(ctypes.string_at(call("TensorData", tensor), size), dtype).reshape(shape)


status, graph, options = call("NewStatus"), call("NewGraph"), call("NewSessionOptions")
tags = (c_char_p * 1)(b"serve")
session = call(
    "LoadSessionFromSavedModel", options, None, model.encode(), tags, 1, graph, None, status
)
check()
feeds, results = dict(np.load(feeds_file)), (c_void_p * len(fetches))()
fed = outputs(feeds), (c_void_p * len(feeds))(*map(to_tensor, feeds.values())), len(feeds)
fetched = outputs(fetches), results, len(fetches)
call("SessionRun", session, None, *fed, *fetched, None, 0, None, status)
check()
np.savez(answers_file, *(to_array(c_void_p(result)) for result in results))
