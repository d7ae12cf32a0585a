"""The loaders, on small files in the publishers' formats."""

import functools
import gzip
import hashlib
import http.server
import shutil
import struct
import tarfile
import threading

import numpy as np
import pytest

from adam_jax.paper import InputError, data, files

IMAGES = np.arange(12 * 4 * 5, dtype=np.uint8).reshape(12, 4, 5)
LABELS = np.arange(12, dtype=np.uint8) % 10


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def write_mnist(folder, rename=str, pack=gzip.compress, labels=LABELS):
    arrays = zip(files.IDX_NAMES, [IMAGES, labels, IMAGES[:3], labels[:3]], strict=True)
    return write(folder, {rename(name): pack(idx(array)) for name, array in arrays})


def archived(folder, name):
    (root,) = folder.iterdir()
    with tarfile.open(folder / name, "w:gz" if name.endswith("gz") else "w") as tar:
        tar.add(root, root.name)
    shutil.rmtree(root)


@pytest.mark.parametrize(
    ("rename", "pack"),
    [
        (str, gzip.compress),
        (str, bytes),
        (lambda name: name[:-3], bytes),
        (lambda name: name[:-3].replace("-idx", ".idx"), bytes),
        (lambda name: f"mnist/{name}", gzip.compress),
        (lambda name: f"MNIST/raw/{name[:-3]}", bytes),
        (lambda name: f"{name[:-3]}/{name[:-3]}", bytes),
        (lambda name: name.replace("-idx", ".idx"), gzip.compress),
    ],
)
def test_idx_packed_or_unpacked(tmp_path, rename, pack):
    write_mnist(tmp_path, lambda name: f"FashionMNIST/{name}", labels=LABELS[::-1])
    train, test, _ = data.load("mnist", write_mnist(tmp_path, rename, pack))
    np.testing.assert_array_equal(train.inputs[..., 0], IMAGES)
    np.testing.assert_array_equal(test.labels, LABELS[:3])


@pytest.mark.parametrize(
    ("position", "contents", "message"),
    [
        (0, gzip.compress(idx(IMAGES))[:-20], "truncated"),
        (0, idx(IMAGES)[:-1], "claims 240 bytes, and it holds 239"),
        (0, struct.pack(">4I", 0x803, 2**32 - 1, 2**31, 28), "header claims"),
        (0, b"", "no IDX header"),
        (0, b"<html>404 Not Found</html>", "no IDX header"),
        (1, idx(LABELS[:5]), "12 images for 5 labels"),
        (1, idx(LABELS + 5), "label 14"),
        (2, idx(IMAGES[:3, :2]), "not the size"),
    ],
    ids=range(8),
)
def test_damaged_idx(tmp_path, position, contents, message):
    write(write_mnist(tmp_path), {files.IDX_NAMES[position]: contents})
    with pytest.raises(
        InputError, match=f"{files.IDX_NAMES[position]}.*{message}.*Download it again"
    ):
        data.load("mnist", tmp_path)


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist", "cifar10", "imdb"])
def test_missing_files(tmp_path, name):
    with pytest.raises(InputError, match="has no .* Get it from http"):
        data.load(name, tmp_path)
    with pytest.raises(InputError, match="is not a folder"):
        data.load(name, tmp_path / "typo")


def test_mnist_is_not_taken_for_fashion(tmp_path):
    write_mnist(tmp_path, labels=np.uint8([5, 0, 4, 1, 9, 2, 1, 3, 1, 4, 3, 5]))
    with pytest.raises(InputError, match="holds mnist, not fashion-mnist"):
        data.load("fashion-mnist", tmp_path)


def write_cifar(folder, cut=0):
    red_green_blue = bytes([10] * 1023 + [11] + [20] * 1024 + [30] * 1024)
    names = [f"data_batch_{i}" for i in range(1, 6)] + ["test_batch"]
    records = {name: bytes([label]) + red_green_blue[cut:] for label, name in enumerate(names)}
    return write(folder, {f"cifar-10-batches-bin/{name}.bin": r * 2 for name, r in records.items()})


@pytest.mark.parametrize("archive", [None, "cifar-10-binary.tar.gz", "cifar-10-binary.tar"])
def test_cifar10(tmp_path, archive):
    write_cifar(tmp_path)
    if archive:
        archived(tmp_path, archive)
    write(tmp_path, {f"cifar-10-binary.tar.gz.{ending}": b"other" for ending in ("md5", "1")})
    train, test, _ = data.load("cifar10", tmp_path)
    assert (train.labels.tolist(), test.labels.tolist()) == ([0, 0, 1, 1, 2, 2, 3, 3, 4, 4], [5, 5])
    assert train.inputs.shape == (10, 32, 32, 3)
    assert train.inputs[0, 31, 30:].tolist() == [[10, 20, 30], [11, 20, 30]]


def test_damaged_cifar10(tmp_path):
    with pytest.raises(InputError, match="data_batch_1.bin.*whole records"):
        data.load("cifar10", write_cifar(tmp_path, cut=1))
    (write_cifar(tmp_path) / "cifar-10-batches-bin/data_batch_3.bin").unlink()
    with pytest.raises(InputError, match="no data_batch_3.bin"):
        data.load("cifar10", tmp_path)


def write_imdb(folder, splits=("train", "test")):
    texts = {"pos": "Good, good café<br />film", "neg": "\ufeffbad\r\nfilm"}
    reviews = {
        f"aclImdb/{split}/{kind}/{i}_7.txt": text.encode()
        for split in splits for kind, text in texts.items() for i in range(5)
    }  # fmt: skip
    clutter = {"aclImdb/train/unsup/0_0.txt": b"other", "aclImdb/train/pos/._0_7.txt": b"\xff"}
    return write(folder, reviews | clutter)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("splits", "sizes"), [(("train", "test"), (10, 10)), (("train",), (8, 2))])
def test_imdb(tmp_path, packed, splits, sizes):
    write_imdb(tmp_path, splits)
    if packed:
        archived(tmp_path, "aclImdb_v1.tar.gz")
    train, test, classes = data.load("imdb", tmp_path)
    assert (len(train.labels), len(test.labels), classes) == (*sizes, 2)
    bad_cafe_film_good = np.array([[1, 0, 1, 0], [0, 1, 1, 1]], bool)
    np.testing.assert_array_equal(train.inputs, bad_cafe_film_good[train.labels])


@pytest.mark.parametrize(("text", "message"), [(b"", "empty"), ("café".encode("utf-16"), "UTF-8")])
def test_unreadable_review(tmp_path, text, message):
    write(write_imdb(tmp_path), {"aclImdb/test/neg/3_7.txt": text})
    with pytest.raises(InputError, match=f"test/neg/3_7.txt.*{message}"):
        data.load("imdb", tmp_path)


@pytest.mark.parametrize("archive", ["aclImdb_v1.tar.gz", "aclImdb_v1.tar"])
@pytest.mark.parametrize("kept", [0.4, 0.5, 0.6])
def test_truncated_archive(tmp_path, archive, kept):
    archived(write_imdb(tmp_path), archive)
    contents = (tmp_path / archive).read_bytes()
    write(tmp_path, {archive: contents[: int(kept * len(contents))]})
    with pytest.raises(InputError, match="truncated"):
        data.load("imdb", tmp_path)


def test_reviews_with_no_words(tmp_path):
    for review in write_imdb(tmp_path).rglob("*_7.txt"):
        review.write_text("!")
    with pytest.raises(InputError, match="no words"):
        data.load("imdb", tmp_path)


def test_data_past_the_size_limit(tmp_path, monkeypatch):
    with open(write_mnist(tmp_path / "huge") / files.IDX_NAMES[0], "wb") as file:
        file.truncate(6 * 10**9)
    with pytest.raises(InputError, match="over 512 MiB"):
        data.load("mnist", tmp_path / "huge")
    monkeypatch.setattr(files, "LARGEST_DATA_SET", 10_000)
    write(write_mnist(tmp_path / "packed"), {files.IDX_NAMES[0]: gzip.compress(bytes(20_000))})
    for name, folder in ("mnist", tmp_path / "packed"), ("cifar10", write_cifar(tmp_path / "tree")):
        with pytest.raises(InputError, match="the limit, packed or unpacked"):
            data.load(name, folder)


class StallsOnce(http.server.SimpleHTTPRequestHandler):
    def copyfile(self, source, output):
        if getattr(self.server, "has_stalled", False):
            super().copyfile(source, output)
        self.server.has_stalled = True


def test_downloads_once_and_checks(tmp_path, monkeypatch):
    site = write_mnist(tmp_path / "site")
    checksums = {
        file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in site.iterdir()
    }
    handler = functools.partial(StallsOnce, directory=site)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setitem(files.SOURCES, "mnist", (url, checksums))
        monkeypatch.setitem(
            files.SOURCES, "fashion-mnist", (url, dict.fromkeys(checksums, "0" * 64))
        )
        data.load("mnist")
        with pytest.raises(InputError, match="checksum is wrong"):
            data.load("fashion-mnist")
        server.shutdown()
    np.testing.assert_array_equal(data.load("mnist").train.labels, LABELS)
    with pytest.raises(InputError, match="Could not download .*ConnectionError.*--data-dir"):
        data.load("fashion-mnist")


def test_whitening_decorrelates():
    images = data.load("digits").train.inputs[:, 2:6, 2:6]
    pixels = data.whitened(images, regularizer=1e-7).reshape(len(images), -1)
    np.testing.assert_allclose(np.cov(pixels.T), np.eye(16), atol=0.01)
