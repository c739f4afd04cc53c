"""Runs clang-tidy on our C++ and CUDA files in a build folder: python tools/tidy.py <folder> [files]"""

import concurrent.futures
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def clang_flags(entry):
    """The flags of a GCC or nvcc command, for Clang."""
    compiler, *words = shlex.split(entry["command"].replace("-isystem ", "-isystem"))
    flags = [word for word in words if word.startswith(("-I", "-isystem", "-D", "-std", "-m", "-fopenmp"))]
    if entry["file"].endswith(".cpp"):
        # The build's own standard library and omp.h, which need not be the ones that Clang would find.
        headers = Path(subprocess.check_output([compiler, "-print-file-name=include"], text=True).strip())
        return [*flags, f"--gcc-install-dir={headers.parent}", f"-idirafter{headers}"]
    toolkit = Path(compiler).resolve().parent.parent
    flags += ["-xcuda", "--cuda-host-only", f"--cuda-path={toolkit}", "-Wno-unknown-cuda-version"]
    return [*flags, f"-isystem{toolkit}/include/cccl", "-include", str(ROOT / "tools/tidy_cuda.h")]


def is_clean(entry):
    command = ["clang-tidy", "--quiet", entry["file"], "--", *clang_flags(entry)]
    done = subprocess.run(command, cwd=entry["directory"], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(done.stdout + done.stderr, flush=True)
    return done.returncode == 0


def main(build, *files):
    wanted = [Path(name).resolve() for name in files] or [ROOT / name for name in ("src", "python", "tests")]
    # The CPU kernels are compiled once for each instruction set. The last, AMX, leaves out the least.
    entries = {
        entry["file"]: entry
        for entry in json.loads(Path(build, "compile_commands.json").read_text())
        if any(Path(entry["file"]).is_relative_to(path) for path in wanted)
    }
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        clean = list(pool.map(is_clean, entries.values()))
    print(f"clang-tidy: {sum(clean)} of {len(clean)} files are clean")
    return 0 if clean and all(clean) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
