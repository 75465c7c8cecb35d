"""The sdist and the wheel are whole, and the wheel works away from the checkout."""

import site
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

from tests.baton.serving import Serving
from tests.paths import ROOT

BUILD = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["scikit-build"]


def files_in(folder):
    paths = (path for path in (ROOT / folder).rglob("*") if path.is_file())
    return [path for path in paths if "__pycache__" not in path.parts and path.suffix != ".so"]


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """Both are built from the checkout, where `make install` has compiled the kernels already."""
    folder = tmp_path_factory.mktemp("dist")
    flags = ["--sdist", "--wheel", "--no-isolation", "--outdir", folder]
    subprocess.run([sys.executable, "-m", "build", *flags, ROOT], cwd=folder, check=True)
    return folder


def test_the_sdist_holds_all_that_a_wheel_is_built_from(dist):
    with tarfile.open(*dist.glob("*.tar.gz")) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    folders = [*BUILD["wheel"]["packages"], BUILD["cmake"]["source-dir"]]
    sources = {str(path.relative_to(ROOT)) for folder in folders for path in files_in(folder)}
    assert sources | {"pyproject.toml", "README.md", "LICENSE"} <= held


def test_the_wheel_holds_every_file_of_every_package_and_nothing_else(dist):
    with zipfile.ZipFile(*dist.glob("*.whl")) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    native = f"baton_kernels/cpu/_native{sysconfig.get_config_var('EXT_SUFFIX')}"
    assert held == {native} | {
        str(path.relative_to((ROOT / package).parent))
        for package in BUILD["wheel"]["packages"]
        for path in files_in(package)
    }


def test_the_wheel_serves_the_page_and_answers_on_its_own_native_kernels(dist, tiny_llama, tmp_path):
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    install = ["install", "--no-deps", "--no-index", "--no-compile", *dist.glob("*.whl")]
    subprocess.run([sys.executable, "-m", "pip", "--python", home, *install], check=True)
    # Borrow the dependencies. The borrowed folder's own .pth files, which lead to the checkout, are not read.
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))

    with Serving(tiny_llama, program=[home / "bin/baton"]) as serving:
        assert serving.wait_ready().complete()
        assert "text/html" in serving.http.get("/").raise_for_status().headers["Content-Type"]
        for worker in serving.http.get("/status").json()["workers"]:
            assert worker["backend"] == "cpu"
            assert str(packages / "baton_kernels") in Path(f"/proc/{worker['pid']}/maps").read_text()
