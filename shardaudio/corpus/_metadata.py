"""A folder with `metadata.csv` or `metadata.jsonl` files, as Hugging Face's `audiofolder` has them.

Such a file is a manifest for the clips beside and below it. Its rows are looked up among the files
that the folder was found to hold, so they lead nowhere else.
"""

from __future__ import annotations

import marshal
import posixpath
import re
import sqlite3
import unicodedata
from collections.abc import Iterator

from .._problems import Problem, UsageError, warning
from .._wording import spell
from ..errors import LabelError
from ..formats._keys import KeyRule
from ..labels._columns import is_audio_file
from ..labels._options import Reading
from ..storage._access import Access
from ..storage._redact import redact
from ._folder import Grouping, Walk
from ._items import Finding, Item, Part
from ._manifest import ManifestScan, absolute
from ._scratch import as_blob, as_text, scratch_database

NO_ROW = "no-row"
"""The kind of the warning for a clip that its metadata file does not list."""

_METADATA = re.compile(r"(.*/)?metadata\.(csv|tsv|jsonl|parquet)", re.IGNORECASE | re.DOTALL)
_SCHEMA = """
    CREATE TABLE items (data BLOB);
    CREATE TABLE clips (path BLOB, stem BLOB, item INTEGER, is_listed INTEGER);
    CREATE INDEX by_stem ON clips (stem, path);
"""


def with_metadata(
    folder: str,
    walk: Walk,
    grouping: Grouping,
    access: Access,
    reading: Reading,
    key_column: str | None,
) -> Iterator[Finding]:
    """The rows of all metadata files, and then the samples that lie below no such file."""
    with scratch_database(_SCHEMA) as database:
        manifests: dict[str, str] = {}
        for files in walk:
            if isinstance(files, Problem):
                yield files
                continue
            if found := [file for file in files if _METADATA.fullmatch(file.name)]:
                manifests[posixpath.dirname(f"/{found[0].name}")] = _only_one(found).url
            for item in grouping.items([file for file in files if file not in found]):
                if isinstance(item, Problem):
                    yield item
                else:
                    _add(database, item)
        if manifests:
            scan = _MetadataScan(database, folder, access, reading, grouping.keys, key_column)
            for item in scan.items(list(manifests.values()), list(manifests)):
                yield item if isinstance(item, Problem) else scan.with_files(item)
            yield from _unlisted(database, manifests)
        else:
            refuse_options_for_rows(folder, reading, key_column)
        listed = "SELECT item FROM clips WHERE is_listed"
        query = f"SELECT data FROM items WHERE rowid NOT IN ({listed}) ORDER BY rowid"
        for (data,) in database.execute(query):
            item = _loaded(data)
            if _manifest_for(f"/{item.parts[0].name}", manifests) is None:
                yield item


def refuse_options_for_rows(folder: str, reading: Reading, key_column: str | None) -> None:
    """For a folder that gives no rows, where they would do nothing."""
    if key_column or reading != Reading():
        options = spell(
            "key_column=, on=, delimiter=, columns= and segments=",
            "--key-column, --on, --delimiter, --columns and --segments",
        )
        raise UsageError(
            f"{redact(folder)}: {options} are for a manifest, or for a folder whose metadata file "
            "is used. Name the manifest, or leave them out."
        )


def _only_one(found: list[Part]) -> Part:
    if len(found) > 1:
        raise LabelError(
            f"{found[1].name} lies beside it, and it is not evident which to use. Give one of them "
            "as the source, or remove the other.",
            url=redact(found[0].url),
        )
    return found[0]


def _add(database: sqlite3.Connection, item: Item) -> None:
    data = marshal.dumps((item.key, list(map(tuple, item.parts))))
    number = database.execute("INSERT INTO items VALUES (?)", (data,)).lastrowid
    for name in filter(is_audio_file, (part.name for part in item.parts)):
        values = as_blob(f"/{name}"), _stem_of(name), number
        database.execute("INSERT INTO clips VALUES (?, ?, ?, 0)", values)


def _loaded(data: bytes) -> Item:
    key, parts = marshal.loads(data)
    return Item(key, tuple(map(Part._make, parts)))


def _stem_of(path: str) -> bytearray:
    return as_blob(_composed(path.rpartition("/")[2].rpartition(".")[0]))


def _composed(text: str) -> str:
    """macOS may store an accent as a character of its own, where the metadata does not."""
    return unicodedata.normalize("NFC", text)


def _manifest_for(path: str, manifests: dict[str, str]) -> str | None:
    while manifests and path != "/":
        if (path := posixpath.dirname(path)) in manifests:
            return manifests[path]
    return None


def _unlisted(database: sqlite3.Connection, manifests: dict[str, str]) -> Iterator[Problem]:
    for (path,) in database.execute("SELECT path FROM clips WHERE NOT is_listed"):
        if manifest := _manifest_for(as_text(path), manifests):
            yield warning(NO_ROW, "it has no row", redact(manifest), as_text(path)[1:])


class _MetadataScan(ManifestScan):
    """Its paths start at the top of the folder, with a slash, until `with_files` replaces them."""

    def __init__(
        self,
        database: sqlite3.Connection,
        folder: str,
        access: Access,
        reading: Reading,
        keys: KeyRule | None,
        key_column: str | None,
    ) -> None:
        super().__init__(access, reading, keys, key_column)
        self._database = database
        self._top = absolute(folder).rstrip("/")

    def _start_of_keys(self, root: str) -> str:
        return "/"

    def _widen_common(self, url: str) -> None:
        """Keys always start at the top."""

    def _file_of(self, names: list[str], root: str) -> str | None:
        for name in names:
            if is_audio_file(redact(name)):
                return self._by_path(name, root)
        return next(filter(None, (self._by_id(name, root) for name in names)), None)

    def _by_path(self, name: str, root: str) -> str:
        relative = name.replace("\\", "/")
        if relative.startswith(f"{self._top}/"):
            relative = relative[len(self._top) + 1 :]
        elif not relative.startswith("/"):
            relative = f"{root}/{relative}".lstrip("/")
        path = f"/{posixpath.normpath(relative)}"
        query = "SELECT 1 FROM clips WHERE stem = ? AND path = ?"
        if self._database.execute(query, (_stem_of(path), as_blob(path))).fetchone():
            return path
        alike = [other for other in self._namesakes(path) if _composed(other) == _composed(path)]
        if len(alike) != 1:
            raise LabelError(
                f"there is no file {redact(name)!r} in the folder. Correct it. If it lies "
                "elsewhere, give this metadata file as the source."
            )
        return alike[0]

    def _by_id(self, name: str, root: str) -> str | None:
        """LJ Speech and its like name a clip by its stem alone, though it lies in a subfolder."""
        found = [
            path
            for path in self._namesakes(f"{name}.")
            if path.startswith(f"{root.rstrip('/')}/")
            and _composed(path).rpartition(".")[0].endswith(f"/{_composed(name)}")
        ]
        if len(found) > 1:
            raise LabelError(
                f"{redact(name)!r} may be {found[0][1:]} or {found[1][1:]}. Write the file's path."
            )
        return found[0] if found else None

    def _namesakes(self, path: str) -> list[str]:
        found = self._database.execute("SELECT path FROM clips WHERE stem = ?", (_stem_of(path),))
        return [as_text(other) for (other,) in found]

    def with_files(self, item: Item) -> Item:
        """The row's clip, and the files of its stem that are no clips."""
        path = item.parts[0].url
        where, values = "WHERE stem = ? AND path = ?", (_stem_of(path), as_blob(path))
        self._database.execute(f"UPDATE clips SET is_listed = 1 {where}", values)
        query = f"SELECT data FROM clips JOIN items ON items.rowid = item {where}"
        parts = _loaded(self._database.execute(query, values).fetchone()[0]).parts
        clip = next(part for part in parts if part.name == path[1:])
        others = [part for part in parts if not is_audio_file(part.name)]
        return item._replace(parts=(clip._replace(field=item.parts[0].field), *others))
