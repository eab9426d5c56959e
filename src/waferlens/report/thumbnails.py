"""JPEG thumbnails of the defects in a lot report."""

import numpy as np

from waferlens.core.image import Image
from waferlens.core.settings import ReadSettings
from waferlens.imaging.drawing import ImageRenderer, encode_jpeg
from waferlens.inference.pipeline import Pipeline
from waferlens.lots.wafer_summary import LotSummary, SiteKey
from waferlens.report.sampling import sample_evenly

MAX_THUMBNAILS = 10_000

_TOTAL_PIXEL_BUDGET = 80e6
_MIN_SIDE = 96
_MAX_SIDE = 384
_JPEG_QUALITY = 70


def compute_thumbnail_side(thumbnail_count: int) -> int:
    """Return a side in pixels that decreases with `thumbnail_count`, to limit the size of the report."""
    pixels_per_thumbnail = _TOTAL_PIXEL_BUDGET / max(thumbnail_count, 1)
    return int(np.clip(pixels_per_thumbnail**0.5, _MIN_SIDE, _MAX_SIDE))


def render_thumbnail(image: Image, max_side: int) -> bytes:
    zoom = min(1, max_side / max(image.width, image.height))
    pixels = ImageRenderer(image).render_region((0, 0, image.width, image.height), zoom)
    return encode_jpeg(pixels, _JPEG_QUALITY)


def collect_thumbnails(lot_summary: LotSummary) -> dict[SiteKey, bytes]:
    """Return the existing thumbnails, and render those missing from an even sample of `MAX_THUMBNAILS` defects."""
    readable_keys = [key for key, page in lot_summary.pages.items() if not page.problem]
    sampled_keys = sample_evenly(readable_keys, MAX_THUMBNAILS)
    missing_keys = [key for key in sampled_keys if key not in lot_summary.thumbnails]
    side = compute_thumbnail_side(len(sampled_keys))
    pipeline = Pipeline(
        lambda _, image: render_thumbnail(image, side),
        lambda *_: b"",  # an unreadable image gets an empty thumbnail
        ReadSettings(data_bar_height=0),
        color=True,
    )
    new_thumbnails = pipeline.stream(lot_summary.pages[key] for key in missing_keys)
    return lot_summary.thumbnails | dict(zip(missing_keys, new_thumbnails, strict=True))
