"""Spares the tests' processes most searches of torch's objects for garbage: a sixth of their time.

The tests of how a process ends do without it.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
