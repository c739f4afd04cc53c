"""The manual's examples."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", "docs/python.md", "docs/migration.md", "docs/training.md", "docs/quantization.md"]


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    assert found
    return found


@pytest.mark.parametrize("page", PAGES)
def test_python_examples_run(page):
    exec(compile("\n".join(blocks(page, "python")), page, "exec"), {})


@pytest.mark.parametrize(("language", "source"), [("cpp", "layer_cpu.cpp"), ("cmake", "CMakeLists.txt")])
def test_cpp_page_quotes_the_example_that_ctest_runs(language, source):
    for block in blocks("docs/cpp.md", language):
        assert block in (ROOT / "examples/cpp" / source).read_text()


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_readme_links_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"](docs/{page.name})" not in readme] == []


def test_training_example_follows_plain_pytorch():
    ours, plain = runpy.run_path(str(ROOT / "examples/train.py"))["main"]()
    assert ours[-1] < ours[0] / 10
    assert ours == pytest.approx(plain, rel=0.05)
