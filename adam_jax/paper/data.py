"""The data sets, as NumPy arrays: images in bytes with channels last, or bags of words."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_digits
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.model_selection import train_test_split

from adam_jax.paper import InputError, files


class Split(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray


class Dataset(NamedTuple):
    train: Split
    test: Split
    classes: int = 10


def load(name: str, data_dir: Path | None = None) -> Dataset:
    if name == "digits":
        digits = load_digits()
        return _held_out(
            np.rint(digits.images[..., None] * 255 / 16).astype(np.uint8), digits.target
        )
    if name == "synthetic-words":
        return _synthetic_words()
    if name == "imdb":
        return _bag_of_words(*reviews(data_dir))
    folder = files.folder_of(name, data_dir)
    return _cifar10(folder) if name == "cifar10" else _idx_dataset(name, folder)


def _held_out(inputs: np.ndarray, labels: np.ndarray, classes: int = 10) -> Dataset:
    train, test = train_test_split(np.arange(len(labels)), test_size=0.2, random_state=0)
    return Dataset(Split(inputs[train], labels[train]), Split(inputs[test], labels[test]), classes)


def _checked(images: np.ndarray, labels: np.ndarray, source: Path) -> Split:
    if len(images) != len(labels) or not images.size:
        raise files.damaged(source, f"{len(images)} images for {len(labels)} labels")
    if labels.max() > 9:
        raise files.damaged(source, f"it has the label {labels.max()}")
    return Split(images, labels.astype(np.int32))


def _idx_array(file: Path, rank: int) -> np.ndarray:
    contents, start = files.read(file), 4 + 4 * rank
    if len(contents) < start or contents[:4] != bytes([0, 0, 8, rank]):
        raise files.damaged(file, "it has no IDX header of the right kind")
    shape = np.frombuffer(contents, ">u4", rank, offset=4).tolist()
    if math.prod(shape) != len(contents) - start:
        sizes = f"its header claims {math.prod(shape)} bytes, and it holds {len(contents) - start}"
        raise files.damaged(file, sizes)
    return np.frombuffer(contents, np.uint8, offset=start).reshape(shape)


# The two sets use the same file names, so only their contents tell them apart.
_FIRST_LABELS = {(5, 0, 4, 1, 9, 2, 1, 3): "mnist", (9, 0, 0, 3, 0, 2, 7, 2): "fashion-mnist"}


def _idx_dataset(name: str, folder: Path) -> Dataset:
    def find(file_name: str) -> Path:
        if path := files.find(file_name, name, folder):
            return path
        raise files.missing(file_name, name, folder)

    paths = [find(file_name) for file_name in files.IDX_NAMES]
    train, test = (
        _checked(_idx_array(images, 3)[..., None], _idx_array(labels, 1), labels)
        for images, labels in (paths[:2], paths[2:])
    )
    if train.inputs.shape[1:] != test.inputs.shape[1:]:
        raise files.damaged(paths[2], "its images are not the size of the training images")
    if (found := _FIRST_LABELS.get(tuple(train.labels[:8]), name)) != name:
        raise InputError(
            f"{folder} holds {found}, not {name}. Put {name} in a subfolder of that name."
        )
    return Dataset(train, test)


def _cifar10(folder: Path) -> Dataset:
    batches = files.members("cifar10", folder, r"\w+batch(?:_\d)?\.bin")

    def split(*names: str) -> Split:
        for name in names:
            if name not in batches:
                raise files.missing(name, "cifar10", folder)
            if not batches[name] or len(batches[name]) % 3073:
                raise files.damaged(f"{name} in {folder}", "it is not whole records of 3,073 bytes")
        records = np.frombuffer(b"".join(batches[name] for name in names), np.uint8).reshape(
            -1, 3073
        )
        images = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return _checked(images, records[:, 0], folder)

    return Dataset(split(*(f"data_batch_{i}.bin" for i in range(1, 6))), split("test_batch.bin"))


def reviews(data_dir: Path | None) -> tuple[Split, Split]:
    """IMDB's texts. If the files have no test split, a fifth of the rest is held out."""
    folder = files.folder_of("imdb", data_dir)
    found = files.members("imdb", folder, r"(?:train|test)/(?:pos|neg)/[^./][^/]*\.txt")

    def text(name: str) -> str:
        if not found[name]:
            raise files.damaged(f"{name} in {folder}", "it is empty")
        try:
            return found[name].decode().replace("<br />", " ")
        except UnicodeDecodeError as error:
            raise InputError(f"{name} in {folder} is not UTF-8. Save it as UTF-8.") from error

    def split(part: str) -> Split:
        for kind in ("pos", "neg"):
            if not any(name.startswith(f"{part}/{kind}/") for name in found):
                raise files.missing(f"aclImdb/{part}/{kind}", "imdb", folder)
        names = [name for name in found if name.startswith(part)]
        labels = np.array(["/pos/" in name for name in names], np.int32)
        return Split(np.array([text(name) for name in names], object), labels)

    if any(name.startswith("test") for name in found):
        return split("train"), split("test")
    return _held_out(*split("train"))[:2]


def _bag_of_words(train: Split, test: Split) -> Dataset:
    try:
        words = CountVectorizer(max_features=10_000, dtype=np.int32).fit(train.inputs)
    except ValueError as error:
        raise InputError("The reviews hold no words. Point --data-dir at IMDB's files.") from error
    train, test = (
        Split((words.transform(texts) > 0).toarray(), labels) for texts, labels in (train, test)
    )
    return Dataset(train, test, classes=2)


def _synthetic_words(documents: int = 2000, words: int = 1000) -> Dataset:
    """A stand-in for IMDB that needs no download: sparse, with Zipf's word frequencies."""
    random = np.random.default_rng(0)
    present = random.random((documents, words)) < 5 / (5 + np.arange(words))
    score = present @ random.normal(size=words)
    return _held_out(present, (score > np.median(score)).astype(np.int32), classes=2)


def whitened(images: np.ndarray, regularizer: float = 0.1) -> np.ndarray:
    """ZCA whitening: decorrelates the pixels, and leaves images that still look like images."""
    pixels = images.reshape(len(images), -1).astype(np.float32) / 255
    pixels -= pixels.mean(axis=0)
    variances, axes = np.linalg.eigh(pixels.T @ pixels / len(pixels))
    pixels = pixels @ (axes / np.sqrt(variances + regularizer) @ axes.T)
    return (pixels / pixels.std()).reshape(images.shape)
