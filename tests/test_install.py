"""The main job works outside the checkout, from each way of installing."""

import importlib.metadata
import os
import shutil
import subprocess

import pytest
from packaging.requirements import Requirement

from tests.helpers import ROOT, python

SOURCES = ("setup.cfg", "pyproject.toml", "README.md")
PACKAGES = ("agents_tk", "agents_tk_client", "exporters")
USE = """
import pathlib, sys
import agents_tk as atk, exporters

print(atk.evaluate(exporters.load_policy("run/policy"), "CartPole-v1")["episode_return"])
for name, module in list(sys.modules.items()):
    if name.split(".")[0] in ("agents_tk", "agents_tk_client", "exporters"):
        assert pathlib.Path(module.__file__).is_relative_to(sys.argv[1]), module
"""


def test_numpy_1_is_refused_and_the_gpu_extra_brings_cuda():
    needs = list(map(Requirement, importlib.metadata.requires("agents-tk")))
    # TensorFlow allows it, and crashes under it.
    assert ["1.26.4" in x.specifier for x in needs if x.name == "numpy"] == [False]
    (cuda,) = (x for x in needs if "and-cuda" in x.extras)
    assert "gpu" in str(cuda.marker)


def wheel(project):
    python("-m", "build", "--wheel", cwd=project)
    return next((project / "dist").glob("agents_tk-*.whl"))


def git_url(project):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        subprocess.run(["git", *command], cwd=project, check=True, capture_output=True)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_installed_package_trains_exports_and_acts(package, tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    for name in PACKAGES:
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in SOURCES:
        shutil.copy(ROOT / name, project)
    # The dependencies come from this environment, which was made from the same setup.cfg.
    python("-m", "pip", "install", "--no-deps", "--target", site, package(project))
    outside = {"cwd": tmp_path, "PYTHONPATH": str(site)}
    # The other tests cut XLA's compiler short. This one runs it as users do.
    outside["XLA_FLAGS"] = "" if package is wheel else os.environ["XLA_FLAGS"]
    flags = ("--steps", 20_000, "--seed", 0, "--out", "run")
    python(site / "bin" / "agents-tk", "train", "CartPole-v1", *flags, **outside)
    assert float(python("-c", USE, site, **outside).stdout.split()[-1]) > 100
