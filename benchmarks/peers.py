"""Other toolkits, each installed on first use into a venv of its own under .peers/."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).resolve().parents[1] / ".peers"
_BASELINES = ("torch==2.13.0", "stable-baselines3==2.9.2", "gymnasium==1.4.0")
_ENVS = ("bsuite", "minigrid", "opencv-python-headless")
_REJAX = ("rejax==0.1.3", "gymnax==0.0.9", "brax==0.14.2", "mujoco==3.9.0", "mujoco-mjx==3.9.0")


class Peer(NamedTuple):
    python: str
    packages: tuple[str, ...]
    # One more, whose own pins are too old to install.
    unpinned: str | None = None


# TF-Agents needs Python 3.11 or older, and the newest JAX 3.12 or newer.
PEERS = {
    "stable-baselines3": Peer("3.11", (*_BASELINES, "gymnasium[atari,box2d,mujoco]", *_ENVS)),
    # With no extra, since TensorFlow and Keras import whatever they find.
    "agents-tk": Peer("3.11", (str(FOLDER.parent),)),
    "sbx": Peer("3.11", (*_BASELINES, "sbx-rl==0.28.0", "jax==0.10.2")),
    "rejax": Peer("3.12", (*_REJAX, "jax==0.12.1")),
    "rejax-gpu": Peer("3.12", (*_REJAX, "jax[cuda12]==0.12.1")),
    "mctx": Peer("3.12", ("mctx", "jax==0.12.1")),
    "d3rlpy": Peer("3.11", ("torch==2.13.0", "d3rlpy==2.8.1")),
    "obp": Peer(
        "3.11", ("torch==2.13.0", "scikit-learn", "seaborn", "tqdm", "pyyaml"), "obp==0.5.7"
    ),
    "tf-agents": Peer(
        "3.11", ("tf-agents==0.19.0", "tensorflow-cpu==2.15.1", "numpy<2", "gymnasium==1.0.0")
    ),
}


def peer_python(name):
    peer = PEERS[name]
    python, record = FOLDER / name / "bin" / "python", FOLDER / name / "installed"
    if not record.exists() or record.read_text() != str(peer):
        base = shutil.which(f"python{peer.python}")
        if base is None:
            sys.exit(f"{name} is measured on Python {peer.python}. Put that on PATH.")
        subprocess.run([base, "-m", "venv", FOLDER / name], check=True)
        subprocess.run(
            [*(pip := [python, "-m", "pip", "install", "-q"]), *peer.packages], check=True
        )
        if peer.unpinned:
            subprocess.run(
                [*pip, "--no-deps", "--ignore-requires-python", peer.unpinned], check=True
            )
        record.write_text(str(peer))
    return python


if __name__ == "__main__":
    peer_python(sys.argv[1])
