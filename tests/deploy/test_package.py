"""The package works away from the checkout."""

import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.cli.serving import Serving

ROOT = Path(__file__).parents[2]


def test_a_wheel_built_from_the_sdist_serves_on_its_own_native_kernels(tiny_llama, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], cwd=tmp_path, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    subprocess.run([sys.executable, "-m", "pip", "--python", home, "install", "--no-deps", wheel], check=True)
    # Borrow the dependencies. The borrowed folder's own .pth files, which lead to the checkout, are not read.
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))

    with Serving(tiny_llama, program=[home / "bin/baton"]) as serving:
        assert serving.wait_ready().complete()
        for worker in serving.http.get("/status").json()["workers"]:
            assert worker["backend"] == "cpu"
            assert str(packages / "baton_kernels") in Path(f"/proc/{worker['pid']}/maps").read_text()
