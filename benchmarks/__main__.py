"""Run the benchmarks behind docs/speed.md, one after another, on a machine that is doing nothing else.

python -m benchmarks DATA
"""

import subprocess
import sys

if len(sys.argv) != 2:
    raise SystemExit(__doc__)
data = sys.argv[1]

for name, *arguments in [
    ("rounds",),
    ("scale", data),
    ("tables", "heart", data),
    ("tables", "large"),
    ("mixed", "glmer", data),
    ("mixed", "large"),
    ("verdict", data),
    ("sweep", f"{data}/heart"),
    ("rehearsal", data),
    ("masking",),
    ("tour",),
]:
    print(f"\n== {name} {' '.join(arguments)}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments], check=True)
