"""Finds the publishers' files, in a folder or by download, and unpacks them."""

import gzip
import io
import re
import tarfile
import zlib
from pathlib import Path

import pooch

from adam_jax.paper import InputError

LARGEST_DATA_SET = 512 * 2**20
IDX_NAMES = [
    f"{split}-{kind}-ubyte.gz"
    for split in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
]


def _idx_checksums(*md5: str) -> dict[str, str]:
    return {name: f"md5:{checksum}" for name, checksum in zip(IDX_NAMES, md5, strict=True)}


SOURCES = {
    "mnist": (
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        _idx_checksums(
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
    ),
    "fashion-mnist": (
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        _idx_checksums(
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
    ),
    "cifar10": (
        "https://www.cs.toronto.edu/~kriz/",
        {
            "cifar-10-binary.tar.gz": (
                "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
            )
        },
    ),
    "imdb": (
        "https://ai.stanford.edu/~amaas/data/sentiment/",
        {"aclImdb_v1.tar.gz": "c40f74a18d3b61f90feba1e17730e0d38e8b97c05fde7008942e91923d1658fe"},
    ),
}


def folder_of(dataset: str, data_dir: Path | None) -> Path:
    """The user's folder for `dataset`; or the cache, after downloading what it lacks."""
    if data_dir is not None:
        if not data_dir.is_dir():
            raise InputError(
                f"{data_dir} is not a folder. Give --data-dir the folder with the files."
            )
        return data_dir
    url, checksums = SOURCES[dataset]
    cache = Path(pooch.os_cache("adam-jax")) / dataset
    downloads = pooch.create(cache, url, registry=checksums, retry_if_failed=3)
    for name in checksums:
        try:
            downloads.fetch(name, progressbar=True)
        except (OSError, ValueError) as error:
            cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
            raise InputError(
                f"Could not download {url}{name} ({cause}). Check the network, or fetch it "
                "yourself and pass --data-dir."
            ) from error
    return cache


def _plain(name: str) -> str:
    """A name without what unpackers and other loaders change: case, punctuation and `.gz`."""
    return re.sub(r"[-_.]", "", name.lower().removesuffix(".gz"))


def find(name: str, dataset: str, folder: Path) -> Path | None:
    """The publisher's file, up to three folders down, and not under another data set's name."""
    others = {_plain(other) for other in SOURCES if other != dataset}

    def folders(path: Path) -> set[str]:
        return set(map(_plain, path.relative_to(folder).parts[:-1]))

    paths = (path for depth in range(4) for path in sorted(folder.glob("*/" * depth + "*")))
    matches = [
        path
        for path in paths
        if _plain(path.name) == _plain(name) and path.is_file() and not folders(path) & others
    ]
    return min(matches, key=lambda path: _plain(dataset) not in folders(path), default=None)


def missing(name: str, dataset: str, folder: Path) -> InputError:
    return InputError(
        f"{folder} has no {name}. Get it from {SOURCES[dataset][0]} and put it there."
    )


def damaged(file: Path | str, why: object) -> InputError:
    return InputError(f"{file} is truncated or damaged ({why}). Download it again.")


def _check_size(size: int, source: Path) -> None:
    if size > LARGEST_DATA_SET:
        raise InputError(
            f"{source} holds over {LARGEST_DATA_SET >> 20} MiB, which is the limit, packed or "
            "unpacked. Use the publisher's own file."
        )


def read(file: Path) -> bytes:
    """The file's contents, unpacked. Browsers unpack a .gz and keep its name, so bytes decide."""
    _check_size(file.stat().st_size, file)
    contents = file.read_bytes()
    if contents.startswith(b"\x1f\x8b"):
        try:
            contents = gzip.GzipFile(fileobj=io.BytesIO(contents)).read(LARGEST_DATA_SET + 1)
        except (EOFError, OSError, zlib.error) as error:
            raise damaged(file, error) from error
    _check_size(len(contents), file)
    return contents


def members(dataset: str, folder: Path, pattern: str) -> dict[str, bytes]:
    """The files whose paths end in `pattern`, from the dataset's archive or its unpacked tree."""
    wanted = re.compile(f"(?:^|/)({pattern})$")
    (name,) = SOURCES[dataset][1]
    archive = find(name, dataset, folder)
    if archive is None:
        folder = folder / dataset if (folder / dataset).is_dir() else folder
        matches = ((wanted.search(path.as_posix()), path) for path in sorted(folder.rglob("*")))
        paths = {match[1]: path for match, path in matches if match and path.is_file()}
        _check_size(sum(path.stat().st_size for path in paths.values()), folder)
        found = {member: path.read_bytes() for member, path in paths.items()}
    else:
        try:
            with tarfile.open(fileobj=io.BytesIO(read(archive)), mode="r:") as tar:
                _check_size(sum(entry.size for entry in tar), archive)
                entries = ((wanted.search(entry.name), tar.extractfile(entry)) for entry in tar)
                found = {match[1]: file.read() for match, file in entries if match and file}
        except tarfile.TarError as error:
            raise damaged(archive, error) from error
    if not found:
        raise missing(f"{name}, packed or unpacked", dataset, folder)
    return dict(sorted(found.items()))
