"""Where a run listens, and how each side knows the other.

The client sends a challenge, and the run answers with its `proof`. Only then does the client send
the token, since a port that a run has left may be anyone's. A line of JSON each way follows.
"""

import hmac
import json
import sys
from pathlib import Path
from typing import NamedTuple, Self

from exporters.formats.staging import replacing
from exporters.formats.versioned import DAMAGE, damaged

FOLDER, ADDRESS, STATUS = "control", "address.json", "status.json"
LOOPBACK = "127.0.0.1"
# The bytes of a challenge, of a proof and of a token.
SECRET_SIZE = 32
LONGEST_REQUEST = 2**16


class Address(NamedTuple):
    """The machine, the port on its loopback interface, and a token that is new with each start."""

    machine: str
    port: int
    token: bytes

    def proof(self, challenge: bytes) -> bytes:
        """Returns what only a holder of the token can make of a challenge."""
        return hmac.digest(self.token, challenge, "sha256")

    def write(self, run: Path) -> None:
        """Writes the file so that only this user can read it, or raises."""
        with replacing(run / FOLDER / ADDRESS) as scratch:
            scratch.touch(0o600)
            # On Windows it takes the access list of its folder instead.
            if sys.platform != "win32" and scratch.stat().st_mode & 0o077:
                raise PermissionError("its disk cannot keep a file from other users")
            scratch.write_text(json.dumps(self._asdict() | {"token": self.token.hex()}) + "\n")

    @classmethod
    def read(cls, run: Path) -> Self | None:
        """Returns None if the run has left no address."""
        try:
            found = json.loads((path := run / FOLDER / ADDRESS).read_bytes())
            if (port := int(found["port"])) not in range(2**16):
                raise ValueError(f"{port} is no port")
            return cls(str(found["machine"]), port, bytes.fromhex(found["token"]))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError:
            raise PermissionError(f"Only the user who runs '{run}' can control it.") from None
        except DAMAGE as error:
            raise damaged(path, error, "A run writes it anew when it resumes.") from error
