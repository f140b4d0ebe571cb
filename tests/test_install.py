import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from testing import reference

ROOT = Path(__file__).parents[1]
PACKAGES = (("engine", "sidebranch"), ("kernels", "sidebranch_kernels"))
LIST_IMPORTS = """
import atexit, pathlib, sys
atexit.register(lambda: pathlib.Path("imported.txt").write_text(repr(sys.modules)))
"""


def pip(command, *arguments):
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    options += ["--no-compile"] * (command == "install")
    subprocess.run([sys.executable, "-m", "pip", command, *options, *arguments], check=True)


def run_installed(site, *arguments, **options):
    """Runs the installed command outside the checkout. Returns its result, and the files that it imported."""
    (site / "sitecustomize.py").write_text(LIST_IMPORTS)
    result = subprocess.run(
        [site / "bin" / "sidebranch", *arguments],
        cwd=site.parent,
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
        **options,
    )
    assert result.returncode == 0, result.stderr
    return result, (site.parent / "imported.txt").read_text()


def test_an_installed_wheel_reranks_outside_the_checkout(checkpoint, tmp_path):
    site = tmp_path / "site"
    pip("wheel", "--wheel-dir", tmp_path, ROOT)
    pip("install", "--target", site, *tmp_path.glob("*.whl"))
    record = json.dumps({"prompt": "river?", "responses": ["yes", "no"]})
    result, imported = run_installed(site, "rerank", "-", "--model", checkpoint(), "--dtype", "float32", input=record)
    expected = reference.scalar_scores(checkpoint(), ["river?"] * 2, ["yes", "no"])
    assert json.loads(result.stdout)["scores"] == pytest.approx(expected, abs=1e-4)
    assert re.fullmatch(r"Scored 2 responses .*\n", result.stderr)  # No library adds its own notices.
    for folder, package in PACKAGES:
        assert str(site / package / "__init__.py") in imported
        assert str(ROOT / folder / package) not in imported


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_an_install_from_git_has_the_command_and_every_committed_file(tmp_path):
    site = tmp_path / "site"
    pip("install", "--target", site, f"git+{ROOT.as_uri()}")
    for folder, package in PACKAGES:
        listing = ["git", "ls-tree", "-r", "--name-only", f"HEAD:{folder}/{package}"]
        committed = subprocess.check_output(listing, cwd=ROOT, text=True).splitlines()
        installed = [path.relative_to(site / package) for path in (site / package).rglob("*") if path.is_file()]
        assert sorted(installed) == sorted(map(Path, committed))
    result, imported = run_installed(site, "--help")
    assert "rerank" in result.stdout
    assert str(site / "sidebranch" / "__init__.py") in imported
