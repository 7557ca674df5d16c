"""Task signatures and terminal output."""

import atexit
import gc

# Nearly all that a task allocates is modules. Searching those for garbage, on the way in and out,
# is a good part of a short task's time.
gc.set_threshold(100_000)
atexit.register(gc.freeze)
