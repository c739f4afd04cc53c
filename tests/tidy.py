"""Runs clang-tidy on the C++ files of a build folder. It cannot parse CUDA 13, so those files are left out."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

root, build = Path(__file__).resolve().parent.parent, Path(sys.argv[1]).resolve()
ours = [root / name for name in ("src", "python", "tests")]

# The CPU kernels are compiled once for each instruction set. The last, AMX, leaves out the least.
commands = {
    entry["file"]: entry
    for entry in json.loads((build / "compile_commands.json").read_text())
    if entry["file"].endswith(".cpp") and any(Path(entry["file"]).is_relative_to(folder) for folder in ours)
}
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "compile_commands.json").write_text(json.dumps(list(commands.values())))
    sys.exit(subprocess.call(["run-clang-tidy", "-quiet", "-p", folder]))
