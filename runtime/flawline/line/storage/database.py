"""The SQLite file that contains one row per part."""

import json
import sqlite3
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from flawline.errors import ConfigError

RECORDS_FILE_NAME = "records.sqlite"
APPLICATION_ID = int.from_bytes(b"flaw", "big")
FORMAT_VERSION = 1  # a later format may add tables and columns, and keeps these as they are

SCHEMA = f"""
BEGIN;
CREATE TABLE parts (
    id INTEGER PRIMARY KEY,  -- the order of the verdicts
    part INTEGER NOT NULL,  -- the line's own id, which may wrap
    time TEXT NOT NULL,  -- of the trigger: ISO 8601, UTC
    verdict TEXT NOT NULL,
    cause TEXT,
    reason TEXT NOT NULL,
    detections TEXT NOT NULL,  -- JSON
    latency_ms REAL NOT NULL,
    source TEXT NOT NULL,
    model_checksum TEXT NOT NULL,
    backend TEXT NOT NULL,
    image TEXT,  -- in the images directory, until the quota evicts it
    image_bits INTEGER
);
CREATE INDEX parts_by_time ON parts (time);
CREATE INDEX parts_by_image ON parts (image) WHERE image IS NOT NULL;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
INSERT_STATEMENT = """
INSERT INTO parts (part, time, verdict, cause, reason, detections, latency_ms, source, model_checksum, backend, image,
    image_bits)
VALUES (:part, :time, :verdict, :cause, :reason, :detections, :latency_ms, :source, :model_checksum, :backend, :image,
    :image_bits)
"""


def open_records(directory: Path, *, write: bool) -> sqlite3.Connection:
    path = directory / RECORDS_FILE_NAME
    if not write and not path.is_file():
        raise ConfigError("the records file does not exist", path=path, hint="run the line first")
    uri = f"{path.absolute().as_uri()}?mode={'rwc' if write else 'ro'}"
    try:
        with ExitStack() as cleanup:
            connection = sqlite3.connect(uri, uri=True, check_same_thread=False)
            cleanup.callback(connection.close)
            connection.row_factory = sqlite3.Row
            if write and not connection.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                connection.executescript(SCHEMA)
            _check_format(connection, path)
            if write:
                connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
            cleanup.pop_all()
    except sqlite3.Error as error:
        raise ConfigError(
            str(error), path=path, hint="check the disk, or move the file to start a new database"
        ) from error
    return connection


def insert_rows(connection: sqlite3.Connection, rows: Iterable[dict[str, Any]]) -> None:
    with connection:
        # A generator: SQLite releases the GIL between rows, so a batch delays a verdict by at most one row.
        connection.executemany(
            INSERT_STATEMENT, ({name: _convert_to_sql_value(value) for name, value in row.items()} for row in rows)
        )


def _convert_to_sql_value(value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    # A file name that is not UTF-8 contains surrogates, which SQLite can't encode.
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _check_format(connection: sqlite3.Connection, path: Path) -> None:
    if connection.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise ConfigError("not a flawline records file", path=path, hint="choose another records.folder")
    version = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT_VERSION:
        raise ConfigError(
            f"records format {version} is unsupported (the maximum is {FORMAT_VERSION})",
            path=path,
            hint="upgrade flawline",
        )
