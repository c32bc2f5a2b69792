"""Findings expressed in a file's addresses and notation, and a disk-backed collection of them."""

import sqlite3
import weakref
from collections.abc import Collection, Iterable, Iterator
from itertools import starmap
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import pandas as pd

    from itp.files import Table

EMPTY_LABEL = "(empty)"
LEVELS = ("columns", "rows", "cells")
ROW_KIND_TITLES = {
    "duplicate": "Duplicate rows",
    "near_duplicate": "Near duplicates",
    "repeated_id": "Rows that repeat an id",
    "shifted": "Shifted rows",
}
_ORDER_BY_PROBABILITY = "ORDER BY probability DESC, rowid"


class FileFinding(NamedTuple):
    """One flagged cell. The fields are the columns of the findings file."""

    position: str
    row: int  # index in the table, from 0
    column: str
    value: str
    suggestion: str
    probability: float
    reason: str
    kind: str
    repair_probability: float

    @property
    def suggestion_text(self) -> str:
        """The suggestion for display: "(empty)" if the cell should be blank, and "" if there is none."""
        return self.suggestion or (EMPTY_LABEL if self.repair_probability else "")


class FileRowFinding(NamedTuple):
    """One flagged row. `other_position` and `other_row` locate the earlier row that it repeats, if any."""

    position: str
    row: int
    other_position: str | None
    other_row: int | None
    kind: str
    probability: float
    reason: str


class FileColumnFinding(NamedTuple):
    """One faulty column, as in `Report.column_findings`."""

    column: str
    kind: str
    probability: float
    reason: str
    repair: str
    repair_probability: float
    other_column: str | None

    @property
    def repair_text(self) -> str:
        """The repair for display, with its probability if `--repair` can apply it."""
        confidence = f" (--repair is {self.repair_probability:.0%} sure)" if self.repair_probability else ""
        return f"Repair: {self.repair}{confidence}."


def to_file_findings(table: "Table", findings: "pd.DataFrame") -> list[FileFinding]:
    """Convert `Report.findings` to the addresses and notation of `table`, keeping their order."""
    return [
        FileFinding(
            table.address(record["position"], record["column"]),
            table.row_offset + record["position"],
            record["column"],
            table.written(record["position"], record["column"]),
            table.show(record["column"], record["suggestion"]),
            record["probability"],
            record["reason"],
            record["kind"],
            record["repair_probability"],
        )
        for record in findings.to_dict("records")
    ]


class FindingStore:
    """Cell findings by descending error probability, kept in a temporary SQLite database to bound memory.

    The findings of whole rows and columns are lists beside them.
    """

    def __init__(self, findings: Iterable[FileFinding] = ()) -> None:
        self.row_findings: list[FileRowFinding] = []
        self.column_findings: list[FileColumnFinding] = []
        self._connection = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._connection.close)
        self._connection.execute(f"CREATE TABLE flags ({', '.join(f'[{field}]' for field in FileFinding._fields)})")
        self.add_findings(findings)

    @classmethod
    def from_iterable(cls, findings: Iterable[FileFinding]) -> "FindingStore":
        return findings if isinstance(findings, FindingStore) else cls(findings)

    def add_findings(self, findings: Iterable[FileFinding]) -> None:
        self._connection.executemany(
            f"INSERT INTO flags VALUES ({', '.join('?' * len(FileFinding._fields))})", findings
        )

    def __len__(self) -> int:
        return int(self._connection.execute("SELECT count(*) FROM flags").fetchone()[0])

    def __iter__(self) -> Iterator[FileFinding]:
        return starmap(FileFinding, self._connection.execute(f"SELECT * FROM flags {_ORDER_BY_PROBABILITY}"))

    def worst(self, count: int) -> list[FileFinding]:
        """Return the `count` findings with the highest error probability."""
        return list(
            starmap(
                FileFinding, self._connection.execute(f"SELECT * FROM flags {_ORDER_BY_PROBABILITY} LIMIT ?", (count,))
            )
        )

    def select_rows(self, row_indices: Collection[int]) -> list[FileFinding]:
        query = f"SELECT * FROM flags WHERE [row] IN ({', '.join('?' * len(row_indices))}) {_ORDER_BY_PROBABILITY}"
        return list(starmap(FileFinding, self._connection.execute(query, list(row_indices))))

    @property
    def row_count(self) -> int:
        """The number of rows that have a finding."""
        return int(self._connection.execute("SELECT count(DISTINCT [row]) FROM flags").fetchone()[0])

    def list_row_probabilities(self) -> list[float]:
        """Return the highest error probability in each row that has a cell finding."""
        return [value for (value,) in self._connection.execute("SELECT max(probability) FROM flags GROUP BY [row]")]

    def list_column_faults(self) -> list[FileColumnFinding]:
        """Return one column finding for each fault. A swap has a finding for each of its columns."""
        return list({finding.reason: finding for finding in self.column_findings}.values())

    def group_row_findings(self) -> dict[str, list[FileRowFinding]]:
        """Return the row findings by kind."""
        groups: dict[str, list[FileRowFinding]] = {}
        for finding in self.row_findings:
            groups.setdefault(finding.kind, []).append(finding)
        return groups

    def count_by_cause(self) -> list[tuple[str, str, int]]:
        """Return (column, kind, number of cell findings), by descending number."""
        query = "SELECT [column], kind, count(*) FROM flags GROUP BY 1, 2 ORDER BY 3 DESC, max(probability) DESC"
        return self._connection.execute(query).fetchall()
