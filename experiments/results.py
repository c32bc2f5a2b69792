"""A directory with one JSON file per trial, so that an interrupted run loses only the trial in progress."""

import json
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from itp import InputError

Record = dict[str, Any]
SETTINGS_FILE = "settings.json"


@dataclass(frozen=True)
class ResultStore:
    directory: Path

    def register_settings(self, settings: Record) -> None:
        """Store the settings that all trials share. Raise `InputError` if the directory holds different ones."""
        path = self.directory / SETTINGS_FILE
        if not path.exists():
            _write_json_atomically(path, settings)
        elif (stored_settings := _read_json(path)) != settings:
            raise InputError(
                f"{self.directory} holds results for {stored_settings}, not {settings}. Choose another directory."
            )

    def read_settings(self) -> Record:
        return _read_json(self.directory / SETTINGS_FILE)

    def has_succeeded(self, key: tuple[str, ...]) -> bool:
        return self._get_trial_path(key).exists() and "failure" not in _read_json(self._get_trial_path(key))

    def save(self, key: tuple[str, ...], record: Record) -> None:
        _write_json_atomically(self._get_trial_path(key), record)

    def read_records(self) -> list[Record]:
        return [_read_json(path) for path in sorted(self.directory.glob("trials/*.json"))]

    def _get_trial_path(self, key: tuple[str, ...]) -> Path:
        return self.directory / "trials" / f"{'.'.join(key)}.json"


def run_capturing_failure(function: Callable[[], Record]) -> Record:
    try:
        return function()
    except Exception as error:  # one failed trial must not end a long run
        return {"failure": f"{type(error).__name__}: {error}".splitlines()[0], "traceback": traceback.format_exc()}


def _read_json(path: Path) -> Record:
    return json.loads(path.read_text(encoding="utf-8"))


def _write_json_atomically(path: Path, record: Record) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_suffix(".partial")
    temp_path.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    temp_path.replace(path)
