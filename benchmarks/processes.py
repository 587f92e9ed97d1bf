"""Running a benchmark's own module under each strategy, for those that compare them with stock."""

import json
import subprocess
import sys

# Name: the launcher's flags, and the script's.
SETTINGS = {
    "Stock Keras": ([], ["--strategy=off"]),
    "One device": ([], []),
    **{f"{count} devices": ([], [f"--num_cpu_devices={count}"]) for count in (2, 4, 8)},
    **{f"{count} workers": ([f"--workers={count}"], []) for count in (2, 4)},
}
_MARK = "RESULT "


def result_under(setting, module, *flags, python=sys.executable):
    """Returns what the chief passes to `report`."""
    cluster, strategy_flags = SETTINGS[setting]
    launcher = [python, "-m", "strategy_utils", "launch", *cluster, "--"] if cluster else []
    command = [*launcher, python, "-m", module, *flags, *strategy_flags]
    output = subprocess.check_output(command, text=True, timeout=1800)
    return json.loads(output.partition(_MARK)[2].splitlines()[0])


def report(result):
    print(_MARK + json.dumps(result), flush=True)
