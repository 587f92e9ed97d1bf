"""Python runs this at the start of every process that a test starts.

Those processes see what a plain install gives: Keras would otherwise import the tests' own
libraries, which takes as long as importing TensorFlow. `TEST_EXTRAS=1` shows them.
"""

import atexit
import gc
import os
import sys

if not os.environ.get("TEST_EXTRAS"):
    sys.modules.update(dict.fromkeys(("IPython", "matplotlib", "pandas", "scipy", "sklearn")))
gc.set_threshold(200_000, 50)  # Or collections go through TensorFlow's modules again and again,
atexit.register(gc.freeze)  # and several times more at the exit.
