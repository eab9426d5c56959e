"""Hash images, and find duplicates: copies, flips, rotations and other exposures of the same image."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from waferlens.core.arrays import Array, Floats, Ints
from waferlens.core.graphs import label_components
from waferlens.core.image import Image, to_gray
from waferlens.core.settings import ReadSettings
from waferlens.formats.images import read_image
from waferlens.formats.pages import Page

_THUMBNAIL_SIZE = 32
_NEIGHBOR_COUNT = 8
_DCT_FREQUENCY_COUNT = 12
_PCA_COMPONENT_COUNT = 12
_MAX_PCA_SAMPLES = 2000
_CORRELATION_BATCH_SIZE = 1024
# Different dies of one layout also correlate. A group that is too large is split with the next threshold.
_DUPLICATE_THRESHOLDS = (0.99, 0.997, 0.9995, 0.99999)
_NEAR_DUPLICATE_THRESHOLDS = (0.7, 0.75, 0.8, 0.85, 0.9, 0.94, 0.97)
_MAX_NEAR_DUPLICATE_GROUP_SIZE = 16
_SPLIT_RANKS = {"train": 0, None: 0, "val": 1, "test": 2}


@dataclass(frozen=True, eq=False)
class Fingerprint:
    digest: str
    thumbnail: Floats  # zero mean, unit norm
    source_name: str | None  # the original of an augmented image


def compute_pixel_digest(image: Image) -> str:
    return _hash_pixels(image.pixels)


def list_possible_digests(image: Image, page: Page) -> set[str]:
    """Return each digest under which a model may have recorded `image`.

    A grayscale model hashes the decoder's gray conversion, and the station trains on copies without the data bar.
    """
    variants = [image.pixels]
    if image.pixels.ndim == 3:
        variants.append(to_gray(image.pixels))
        variants.append(read_image(page, ReadSettings(data_bar_height=0), color=False).pixels)
    heights = {image.height, len(image.picture)}
    return {_hash_pixels(pixels[:height]) for pixels in variants for height in heights}


def compute_fingerprint(image: Image, path: str) -> Fingerprint:
    resized = cv2.resize(image.picture, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)
    thumbnail = to_gray(resized).astype(np.float32)
    # Band-pass filter: between two acquisitions of one site, fine detail shifts and the illumination changes.
    thumbnail = cv2.GaussianBlur(thumbnail, (0, 0), 1) - cv2.GaussianBlur(thumbnail, (0, 0), 4)
    thumbnail -= thumbnail.mean()
    norm = max(float(np.linalg.norm(thumbnail)), 1e-3)
    # Roboflow names the augmented versions of a source image `source.rf.<hash>`.
    source_name, separator, _ = Path(path).name.partition(".rf.")
    return Fingerprint(compute_pixel_digest(image), thumbnail / norm, source_name if separator else None)


def find_duplicate_groups(fingerprints: Sequence[Fingerprint], include_near_duplicates: bool = False) -> Ints:
    """Return a group id for each image. Duplicates have the same id.

    With `include_near_duplicates`, so do probable repeat acquisitions of one site. A false match costs a split little.
    """
    image_count = len(fingerprints)
    if image_count < 2:
        return np.zeros(image_count, np.int64)
    thumbnails = np.stack([fingerprint.thumbnail for fingerprint in fingerprints])
    sources, targets, correlations = _find_similar_pairs(thumbnails)
    digests = [fingerprint.digest for fingerprint in fingerprints]
    source_names = [fingerprint.source_name or fingerprint.digest for fingerprint in fingerprints]
    for keys in (digests, source_names):
        # Link each image to the first image with the same key, at any threshold.
        _, first_indices, key_indices = np.unique(keys, return_index=True, return_inverse=True)
        sources = np.append(sources, first_indices[key_indices])
        targets = np.append(targets, np.arange(image_count))
        correlations = np.append(correlations, np.ones(image_count))

    max_duplicate_group_size = min(max(12, image_count // 10), max(2, image_count // 2))
    stages = [(threshold, max_duplicate_group_size) for threshold in _DUPLICATE_THRESHOLDS]
    if include_near_duplicates:
        max_near_duplicate_group_size = min(_MAX_NEAR_DUPLICATE_GROUP_SIZE, image_count // 6)
        stages = [(threshold, max_near_duplicate_group_size) for threshold in _NEAR_DUPLICATE_THRESHOLDS] + stages
    image_thresholds = np.zeros(image_count)
    is_in_oversized_group = np.ones(image_count, bool)
    for threshold, max_group_size in stages:
        image_thresholds[is_in_oversized_group] = threshold
        is_linked = correlations >= np.maximum(image_thresholds[sources], image_thresholds[targets])
        group_ids = label_components(image_count, np.column_stack([sources, targets])[is_linked])
        is_in_oversized_group = np.bincount(group_ids)[group_ids] > max_group_size
    return np.asarray(group_ids)


def describe_cross_split_duplicates(groups: Ints, splits: Sequence[str | None], names: Sequence[str]) -> list[str]:
    """Return a message for each image that has a duplicate in an earlier split (train, then val, then test)."""
    first_index_by_group: dict[int, int] = {}
    messages = []
    for index in sorted(range(len(groups)), key=lambda index: _SPLIT_RANKS[splits[index]]):
        first_index = first_index_by_group.setdefault(int(groups[index]), index)
        first_split = splits[first_index] or "train"
        if _SPLIT_RANKS[first_split] != _SPLIT_RANKS[splits[index]]:
            messages.append(
                f"{names[index]} ({splits[index]}) looks like a copy of {names[first_index]} ({first_split})"
            )
    return messages


def _hash_pixels(pixels: Array) -> str:
    return hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()[:16]


def _find_similar_pairs(thumbnails: Floats) -> tuple[Ints, Ints, Floats]:
    """Return (image indices, neighbor indices, correlations) for the approximate nearest neighbors of each image."""
    from scipy.fft import dctn
    from scipy.spatial import KDTree

    image_count = len(thumbnails)
    # A flip only changes the signs of DCT coefficients and a transpose swaps them, so the features ignore both.
    spectra = np.abs(dctn(thumbnails, axes=(1, 2), norm="ortho"))[:, :_DCT_FREQUENCY_COUNT, :_DCT_FREQUENCY_COUNT]
    features = (spectra + spectra.transpose(0, 2, 1))[:, *np.triu_indices(_DCT_FREQUENCY_COUNT)]
    pca_samples = features[:_MAX_PCA_SAMPLES]
    _, _, components = np.linalg.svd(pca_samples - pca_samples.mean(axis=0), full_matrices=False)
    embeddings = features @ components[:_PCA_COMPONENT_COUNT].T
    _, neighbor_indices = KDTree(embeddings).query(embeddings, min(_NEIGHBOR_COUNT + 1, image_count), eps=0.5)
    flat_thumbnails = thumbnails.reshape(image_count, -1)
    correlations = np.zeros(neighbor_indices.shape, np.float32)
    for start in range(0, image_count, _CORRELATION_BATCH_SIZE):
        batch = slice(start, start + _CORRELATION_BATCH_SIZE)
        neighbors = flat_thumbnails[neighbor_indices[batch]]  # (batch, neighbors, pixels)
        correlations[batch] = (neighbors @ _stack_orientations(thumbnails[batch])).max(axis=2)
    image_indices = np.repeat(np.arange(image_count), neighbor_indices.shape[1])
    return image_indices, neighbor_indices.ravel(), correlations.ravel()


def _stack_orientations(thumbnails: Floats) -> Array:
    """Return the 8 flips and rotations of each thumbnail, with the shape (n, pixels, 8)."""
    flips = (thumbnails, thumbnails[:, ::-1])
    orientations = [np.rot90(flipped, quarter_turns, (1, 2)) for flipped in flips for quarter_turns in range(4)]
    return np.stack(orientations, axis=-1).reshape(len(thumbnails), -1, 8)
