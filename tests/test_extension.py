import subprocess
import sys

from moesaic import _native


def test_the_extension_borrows_no_cpp_runtime():
    """In a process without PyTorch, only the libraries that the extension names can supply its symbols."""
    script = "import ctypes, sys; ctypes.CDLL(sys.argv[1]); print(open('/proc/self/maps').read())"
    result = subprocess.run([sys.executable, "-I", "-c", script, _native.__file__], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "libstdc++" not in result.stdout
