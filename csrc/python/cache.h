// The warm path: from the caller's own arguments straight to an answer table.
// torch_peer/_C.pyi describes each function. The GIL guards all their state.
#pragma once

#include <Python.h>

namespace torch_peer::python {

PyObject* lookup(PyObject* module, PyObject* const* arguments, Py_ssize_t count);
PyObject* connect(PyObject* module, PyObject* arguments);
PyObject* epoch(PyObject* module, PyObject* unused);
PyObject* remember(PyObject* module, PyObject* arguments);
PyObject* forget(PyObject* module, PyObject* arguments);

}  // namespace torch_peer::python
