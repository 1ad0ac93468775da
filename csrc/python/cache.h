// The warm path: from the caller's own arguments straight to an answer table.
// torch_peer/_C.pyi describes each function. The GIL guards all their state.
#pragma once

#include <Python.h>

namespace torch_peer::python {

// Py_True or Py_False, borrowed; null, with no exception, if the answer is not known.
PyObject* remembered(PyObject* device, PyObject* peer);

PyObject* warm_call(PyObject* module, PyObject* arguments);
PyObject* lookup(PyObject* module, PyObject* arguments);
PyObject* connect(PyObject* module, PyObject* arguments);
PyObject* epoch(PyObject* module, PyObject* unused);
PyObject* remember(PyObject* module, PyObject* arguments);
PyObject* forget(PyObject* module, PyObject* arguments);

}  // namespace torch_peer::python
