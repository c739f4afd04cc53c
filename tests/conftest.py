"""A test that takes `device` runs once on each back end of this build."""

import os

import hypothesis
import pytest
import torch

import moesaic

hypothesis.settings.register_profile(
    "moesaic",
    max_examples=int(os.environ.get("MOESAIC_TEST_CASES", "20")),
    derandomize=True,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("moesaic")

BACKENDS = moesaic.backends()
if not any(backend.device == "cuda" for backend in BACKENDS):
    BACKENDS.append(moesaic.Backend("cuda", "cuda", runs_here=False))  # so that its tests are reported as skipped
HAS_GPU = torch.cuda.is_available() and any(backend.device == "cuda" and backend.runs_here for backend in BACKENDS)


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="also run the tests that need several GB of memory")
    parser.addoption("--require-gpu", action="store_true", help="fail, instead of skipping, without a GPU")


def pytest_configure(config):
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))
    if config.getoption("--require-gpu") and not HAS_GPU:
        raise pytest.UsageError("no GPU can run this build; see `moesaic info`")


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    marked = metafunc.definition.get_closest_marker
    chosen = [
        b for b in BACKENDS if (marked("tiles") or "/" not in b.name) and (b.device == "cuda" or not marked("gpu"))
    ]
    if marked("best_backend"):
        chosen = [next((b for b in group if b.runs_here), group[0]) for group in _by_device(chosen)]
    cases = [pytest.param(b, id=b.name, marks=[pytest.mark.gpu] if b.device == "cuda" else []) for b in chosen]
    metafunc.parametrize("backend", cases)


def _by_device(backends):
    return [[b for b in backends if b.device == device] for device in sorted({b.device for b in backends})]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU and a build with CUDA")
    if item.get_closest_marker("huge") and not item.config.getoption("--huge"):
        pytest.skip("needs --huge")
    torch.manual_seed(0)


@pytest.fixture
def device(backend):
    """Selects the back end, and fills every new output and workspace with NaN, as deterministic mode does."""
    if not backend.runs_here:
        pytest.skip(f"this machine cannot run {backend.name}")
    # The public switch also imports the compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    with moesaic.use_backend(backend.name):
        yield torch.device(backend.device)
    torch._C._set_deterministic_algorithms(False)
