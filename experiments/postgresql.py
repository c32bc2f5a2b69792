"""A temporary PostgreSQL server for the tests and for timing."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PASSWORD = secrets.token_hex(8)


def find_postgresql_programs() -> Path | None:
    """Return the directory of the server's programs, which Debian keeps off the PATH."""
    candidates = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)]
    initdb = next(filter(None, candidates), None)
    return Path(initdb).resolve().parent if initdb else None


@contextmanager
def start_postgresql(programs: Path, *, fsync: bool = False) -> Iterator[str]:
    """Run a server that listens only on a socket in a private directory, and yield its URL."""
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    with tempfile.TemporaryDirectory(prefix="itp-pg-") as directory:
        Path(directory, "password").write_text(PASSWORD)
        for path in (directory, Path(directory, "password")) if user else ():
            shutil.chown(path, str(user))
        options: dict[str, Any] = {"user": user, "cwd": directory, "stdout": subprocess.DEVNULL}
        initdb_arguments = "-D data -U itp --pwfile password -A password -E UTF8 --no-locale --no-sync"
        subprocess.run([programs / "initdb", *initdb_arguments.split()], check=True, **options)
        command = [
            str(programs / "postgres"),
            "-D",
            "data",
            "-h",
            "",
            "-k",
            directory,
            "-p",
            "5432",
            f"--fsync={fsync}",
        ]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, **options) as server:
            try:
                while subprocess.run([programs / "pg_isready", "-h", directory, "-p", "5432"], **options).returncode:
                    if server.poll() is not None:
                        raise RuntimeError(f"PostgreSQL exited with status {server.returncode}.")
                    time.sleep(0.05)
                yield f"postgresql://itp:{PASSWORD}@/postgres?host={directory}&port=5432"
            finally:
                server.send_signal(signal.SIGQUIT)
