"""The frameworks, installed once into the user's cache, and kept there until their pins change."""

import os
import shutil
import site
import subprocess
import sys
import venv
from hashlib import sha256
from pathlib import Path

import pytest
from filelock import FileLock
from platformdirs import user_cache_path

HERE = Path(__file__).parent


def installed(pins, install):
    name = sha256(pins.read_bytes() + sys.prefix.encode()).hexdigest()[:12]
    folder = user_cache_path("stepseal-tests", ensure_exists=True) / f"frameworks-{name}"
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "ready").exists():
            folder.mkdir(exist_ok=True)
            install(folder)
            (folder / "ready").touch()
    return folder


@pytest.fixture(scope="session")
def python():
    """An interpreter with the frameworks, in front of this one's packages."""
    scripts = "Scripts" if sys.platform == "win32" else "bin"

    def install(folder):
        venv.create(folder, clear=True, symlinks=sys.platform != "win32")
        pip = [sys.executable, "-m", "pip", "--python", folder, "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "-r", HERE / "requirements.txt"], check=True)
        (next(folder.rglob("site-packages")) / "project.pth").write_text("\n".join(site.getsitepackages()), "utf-8")

    return installed(HERE / "requirements.txt", install) / scripts / "python"


@pytest.fixture(scope="session")
def node_project():
    """A folder with the packages, the recipe and the scenarios."""
    if not (npm := shutil.which("npm")):
        (pytest.fail if "CI" in os.environ else pytest.skip)("npm is not installed")

    def install(folder):
        shutil.copy(HERE / "package.json", folder)
        flags = ["--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts", "--loglevel=error"]
        subprocess.run([npm, "install", *flags], cwd=folder, check=True)

    folder = installed(HERE / "package.json", install)
    for path in (*HERE.glob("agents/*.mjs"), *HERE.glob("agents/*.json"), *HERE.parents[1].glob("examples/*/*.mjs")):
        shutil.copy(path, folder)
    return folder
