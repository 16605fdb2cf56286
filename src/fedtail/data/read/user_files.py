"""Users' files, whether they lie in a folder or in a zip."""

import gzip
import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from fedtail.data import limits
from fedtail.errors import FedtailError
from fedtail.files import file_digest

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".xlsx", ".xlsm", ".xls", ".parquet", ".pq")
#: One of these that lies beside one of the above with the same name is taken for a copy.
OTHER_TABLE_SUFFIXES = (
    *(".data", ".dat", ".arff", ".jsonl", ".ndjson"),
    *(".dta", ".sav", ".zsav", ".sas7bdat", ".xpt"),
)
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".pgm", ".ppm", ".jp2", ".dcm", ".dicom", ".ima"),
)
#: Where a DICOM file says what it is.
_DICOM_MARK = slice(128, 132)
#: Little-endian, and then big-endian.
_FIRST_DICOM_TAG = re.compile(rb"[\x02\x08]\x00[\x00-\x20]\x00|\x00\x08\x00[\x00-\x20]")

_LITTER = ("__macosx", "thumbs.db", "desktop.ini", "__pycache__", "@eadir", "$recycle.bin")
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, gzip.BadGzipFile, RuntimeError)


@dataclass(frozen=True)
class UserFile:
    """One file. `name` is relative to the folder or zip that it was found in."""

    name: PurePosixPath
    path: Path
    archive: zipfile.ZipFile | None = None
    #: Its entry in `archive`.
    member: zipfile.ZipInfo | None = None

    @classmethod
    def at(cls, path: Path) -> "UserFile":
        return cls(PurePosixPath(path.name), path)

    def __str__(self) -> str:
        return f"{self.name} in {self.path}" if self.archive else str(self.path)

    @property
    def stem(self) -> str:
        return self._unpacked_name.stem

    @property
    def suffix(self) -> str:
        return self._unpacked_name.suffix.lower()

    @property
    def _unpacked_name(self) -> PurePosixPath:
        return self.name.with_suffix("") if self.name.suffix.lower() == ".gz" else self.name

    @property
    def is_image(self) -> bool:
        """Whether it is an image. Scanners give DICOM files no ending, or a number."""
        if self.suffix[1:].strip("0123456789") or self.name.name == "DICOMDIR":
            return self.suffix in IMAGE_SUFFIXES
        if self.archive is not None and self.member is not None:
            stream = self.archive.open(self.member)
        else:
            stream = self.path.open("rb")
        with stream:
            return is_dicom(stream.read(_DICOM_MARK.stop))

    def read(self) -> bytes:
        """Return its content, unpacked if it is gzipped."""
        try:
            raw = self._raw()
            if not raw.startswith(b"\x1f\x8b"):
                return raw
            with gzip.GzipFile(fileobj=io.BytesIO(raw)) as stream:
                # Only unpacking tells the size, so a first pass counts it without keeping it.
                while stream.read(1 << 24):
                    limits.check(stream.tell(), limits.FILE_BYTES, "bytes or more", self)
                stream.rewind()
                return stream.read()
        except _UNREADABLE as error:
            raise FedtailError(f"Cannot unpack {self}: {error}") from None

    def digest(self) -> str:
        """Return a hash of its name and content."""
        if self.member is not None:
            return f"{self.name} {self.member.CRC} {self.member.file_size}"
        return f"{self.name} {file_digest(self.path)}"

    def _raw(self) -> bytes:
        """Return its bytes as they are stored, unless there are too many."""
        if self.archive is not None and self.member is not None:
            limits.check(self.member.file_size, limits.FILE_BYTES, "bytes", self)
            return self.archive.read(self.member.filename)
        limits.check(self.path.stat().st_size, limits.FILE_BYTES, "bytes", self)
        return self.path.read_bytes()


def is_dicom(raw: bytes) -> bool:
    """Return whether these are the bytes of a DICOM file.

    An older one has no preamble, and starts with one of the first tags of group 2 or 8.
    """
    return raw[_DICOM_MARK] == b"DICM" or _FIRST_DICOM_TAG.match(raw) is not None


def open_zip(source: Path | bytes, where: object, whole: bool = False) -> zipfile.ZipFile:
    """Return an open archive, unless it would unpack to too much.

    With `whole`, the archive is one document, so its members' sizes count together.
    """
    try:
        archive = zipfile.ZipFile(io.BytesIO(source) if isinstance(source, bytes) else source)
    except zipfile.BadZipFile:
        raise FedtailError(f"{where} is damaged, locked or not what its name says.") from None
    sizes = [entry.file_size for entry in archive.infolist()]
    size = sum(sizes) if whole else max(sizes, default=0)
    limits.check(size, limits.FILE_BYTES, "bytes when unpacked", where)
    return archive


def files_in(path: Path) -> list[UserFile]:
    """Return every file under a folder or in a zip, in order of name and without system litter."""
    if path.is_dir():
        found = list(_walk(path, PurePosixPath(), {path.resolve()}))
    elif path.suffix.lower() == ".zip":
        archive = open_zip(path, path)
        found = []
        for member in archive.infolist():
            name = PurePosixPath(member.filename.replace("\\", "/").lstrip("/"))
            if not member.is_dir() and not any(map(_is_litter, name.parts)):
                found.append(UserFile(name, path, archive, member))
    else:
        return [UserFile.at(path)]
    return sorted(found, key=lambda file: file.name.parts)


def _walk(folder: Path, name: PurePosixPath, above: set[Path]) -> Iterator[UserFile]:
    """Yield the files under a folder. `above` holds the folders on the way to it."""
    for entry in os.scandir(folder):
        if _is_litter(entry.name):
            continue
        path = Path(entry.path)
        if not entry.is_dir():
            yield UserFile(name / entry.name, path)
            continue
        real = path.resolve()
        if real not in above:  # A link may lead back up.
            yield from _walk(path, name / entry.name, above | {real})


def _is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _LITTER
