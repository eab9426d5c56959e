"""Clustering review items by visual similarity."""

import base64
from itertools import pairwise

import cv2
import numpy as np

from waferlens.core.arrays import Floats
from waferlens.core.concurrency import map_in_threads
from waferlens.core.errors import InputError
from waferlens.core.image import to_gray
from waferlens.core.result import Box, Result
from waferlens.station.item_images import get_thumbnail_region, read_item_region
from waferlens.station.items import ReviewItem

_CROP_SIDE = 64
_BLUR_SIGMAS = (1, 2, 4, 8)
_PIXEL_FEATURE_COUNT = 4 + 3 * len(_BLUR_SIGMAS)


def group_similar_items(items: list[ReviewItem]) -> list[list[int]]:
    """Return clusters of indices into `items`.

    Clusters are sorted by their lowest index, and the members of each by decreasing similarity to its centroid.
    """
    from scipy.cluster.hierarchy import fcluster, linkage

    if len(items) < 3:
        return [[index] for index in range(len(items))]
    features = _decode_embeddings(items)  # (items, dimensions)
    if features is None:
        features = _compute_fallback_features(items)
    features = features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-6)
    # Use more clusters than classes: a mixed cluster costs more clicks than a class that is split in two.
    max_cluster_count = max(2, round(len(items) ** 0.5))
    cluster_ids = fcluster(linkage(features, "ward"), max_cluster_count, "maxclust")
    groups = []
    for cluster_id in dict.fromkeys(cluster_ids.tolist()):
        indices = np.flatnonzero(cluster_ids == cluster_id)
        centroid = features[indices].mean(axis=0)
        order = np.argsort(-features[indices] @ centroid, kind="stable")
        groups.append(indices[order].tolist())
    return groups


def _decode_embeddings(items: list[ReviewItem]) -> Floats | None:
    """Decode the classifier embeddings in `Result.appearance`; an item without one gets zeros.

    Returns None if most are missing, or if they come from different models and are therefore not comparable.
    """
    readable_items = [item for item in items if item.merged_result.score is not None]
    model_identities = {item.run_record.identity if item.run_record else None for item in readable_items}
    if len(model_identities) != 1:
        return None
    embeddings = [np.frombuffer(base64.b64decode(item.merged_result.appearance or ""), np.int8) for item in items]
    sizes = [len(embedding) for embedding in embeddings if len(embedding)]
    if 2 * len(sizes) < len(readable_items):
        return None
    zeros = np.zeros(max(sizes))
    return np.array([embedding if len(embedding) else zeros for embedding in embeddings], np.float32)


def _compute_fallback_features(items: list[ReviewItem]) -> Floats:
    """Concatenate standardized pixel features with the one-hot predicted label."""
    features = np.array(list(map_in_threads(_compute_pixel_features, items)))
    features = (features - features.mean(axis=0)) / (features.std(axis=0) + 1e-6) / features.shape[1] ** 0.5
    labels = sorted({item.predicted_label for item in items})
    one_hot_labels = [[item.predicted_label == label for label in labels] for item in items]
    return np.column_stack([features, one_hot_labels])


def _compute_pixel_features(item: ReviewItem) -> Floats:
    """Describe the highest-scoring defect by its size, brightness and difference-of-Gaussians response per scale."""
    result = item.merged_result
    region = _select_feature_region(result)
    x1, y1, x2, y2 = region
    width = x2 - x1
    height = y2 - y1
    try:
        crop = read_item_region(item, result, region, _CROP_SIDE / max(width, height))
    except InputError:
        return np.zeros(_PIXEL_FEATURE_COUNT)
    gray = to_gray(crop).astype(np.float32)
    scale_space = [gray, *(cv2.GaussianBlur(gray, (0, 0), sigma) for sigma in _BLUR_SIGMAS)]
    bands = [fine - coarse for fine, coarse in pairwise(scale_space)]
    band_features = [np.log1p(np.abs([band.std(), band.max(), band.min()])) for band in bands]
    log_sides = np.log(sorted((width, height)))
    return np.concatenate([[*log_sides, gray.mean(), gray.std()], *band_features])


def _select_feature_region(result: Result) -> Box:
    """Return the first defect box whose sides exceed 2 pixels, or the thumbnail region if there is none."""
    for defect in result.accepted_defects:
        x1, y1, x2, y2 = defect.box
        if min(x2 - x1, y2 - y1) > 2:
            return defect.box
    return get_thumbnail_region(result)
