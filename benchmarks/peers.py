"""Other toolkits, each installed on first use into a venv of its own under .peers/."""

import subprocess
import venv
from pathlib import Path

import gymnasium

FOLDER = Path(__file__).resolve().parents[1] / ".peers"
PACKAGES = {
    "stable-baselines3": [
        "torch==2.13.0",
        "stable-baselines3==2.9.2",
        f"gymnasium[mujoco]=={gymnasium.__version__}",
    ]
}


def peer_python(name):
    python, record = FOLDER / name / "bin" / "python", FOLDER / name / "installed"
    if not record.exists() or record.read_text() != str(PACKAGES[name]):
        venv.create(FOLDER / name, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *PACKAGES[name]], check=True)
        record.write_text(str(PACKAGES[name]))
    return python
