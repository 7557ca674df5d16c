// From 3.12 on, Python's headers return None, True and False without a new reference, even to
// code that asks for an older stable ABI. Python 3.11 still counts those references, and aborts
// when they run out, so a cp311-abi3 wheel has to take them whichever Python built it.
#pragma once

#include_next <Python.h>

#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#define Py_RETURN_NONE return Py_NewRef(Py_None)
#define Py_RETURN_TRUE return Py_NewRef(Py_True)
#define Py_RETURN_FALSE return Py_NewRef(Py_False)
