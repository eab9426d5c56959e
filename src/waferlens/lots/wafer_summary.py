"""The results of lot analysis, as plain values for the report. Lengths are in micrometres."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from waferlens.core.arrays import Array, Floats, Ints
from waferlens.formats.klarf.lot import WaferLayout
from waferlens.formats.pages import Page

type SiteKey = tuple[str, int, int]  # (KLARF path, wafer index, row)

# Bits of `WaferSummary.defect_flags`.
CLUSTERED_FLAG = 1
REPEATER_FLAG = 2
ADDER_FLAG = 4


@dataclass(frozen=True)
class DefectGroup:
    """A cluster or a repeater."""

    count: int  # defects in a cluster, or dies of a repeater
    x_um: float  # from the wafer center for a cluster, from the die corner for a repeater
    y_um: float
    extent_um: float
    label: str  # the most frequent class


@dataclass(frozen=True)
class WaferSignature:
    label: str
    score: float
    is_confident: bool
    leads: list[str]


@dataclass
class WaferSummary:
    klarf_path: str
    index: int
    lot: str
    id: str
    step: str
    layout: WaferLayout
    radius: float
    dies: Ints
    defect_ids: Ints
    positions: Floats
    sizes: Floats
    classes: list[str]
    class_indices: Ints  # each defect's index into `classes`
    defect_flags: Array
    area_cm2: float | None
    defective_die_count: int
    clusters: list[DefectGroup] = field(default_factory=list)
    repeaters: list[DefectGroup] = field(default_factory=list)
    adder_count: int | None = None
    density_limit: float | None = None  # a higher `density` is an excursion
    signature: WaferSignature | None = None

    @property
    def density(self) -> float | None:
        return len(self.defect_ids) / self.area_cm2 if self.area_cm2 else None

    @property
    def is_excursion(self) -> bool | None:
        return None if self.density_limit is None else (self.density or 0) > self.density_limit

    @property
    def class_counts(self) -> Counter[str]:
        counts = Counter[str]()
        for name, count in zip(self.classes, np.bincount(self.class_indices).tolist(), strict=True):
            counts[name] += count
        return counts

    def to_csv_row(self) -> dict[str, Any]:
        """Return the row of this wafer in `wafers.csv`."""
        signature = self.signature
        return {
            "klarf": self.klarf_path,
            "lot": self.lot,
            "wafer": self.id,
            "step": self.step,
            "defects": len(self.defect_ids),
            "area_cm2": _round_to_six_digits(self.area_cm2),
            "density_per_cm2": _round_to_six_digits(self.density),
            "excursion": self.is_excursion,
            "dies": len(self.dies),
            "defective_dies": self.defective_die_count,
            "cluster_count": len(self.clusters),
            "clustered_defects": sum(cluster.count for cluster in self.clusters),
            "repeater_count": len(self.repeaters),
            "adders": self.adder_count,
            "pattern": signature and signature.label,
            "pattern_score": signature and signature.score,
            "pattern_unsure": signature and not signature.is_confident,
        }

    def to_dict(self) -> dict[str, Any]:
        return self.to_csv_row() | {
            "classes": dict(self.class_counts.most_common()),
            "clusters": [asdict(cluster) for cluster in self.clusters],
            "repeaters": [asdict(repeater) for repeater in self.repeaters],
            "leads": self.signature.leads if self.signature else [],
        }


@dataclass
class LotSummary:
    wafers: list[WaferSummary] = field(default_factory=list)
    pages: dict[SiteKey, Page] = field(default_factory=dict)  # each defect's first image
    thumbnails: dict[SiteKey, bytes] = field(default_factory=dict)
    captions: Mapping[SiteKey, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def _round_to_six_digits(value: float | None) -> float | None:
    return value and float(f"{value:.6g}")
