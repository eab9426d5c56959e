"""The health check and the Prometheus metrics."""

from collections.abc import Iterable
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from waferlens.core.result import Result
from waferlens.station.station import Station


class ServerMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        options: dict[str, Any] = {"namespace": "waferlens", "registry": self.registry}
        self._uploaded_images = Counter("uploaded_images", "Images inspected through the API.", ["verdict"], **options)
        self.refused_uploads = Counter("refused_uploads", "Uploads rejected because the queue was full.", **options)
        self.queued_uploads = Gauge("queued_uploads", "Uploads being received, waiting or being inspected.", **options)
        self.upload_seconds = Histogram("upload_seconds", "Time from accepting an upload to its response.", **options)
        self._item_counts = Gauge("items", "Review items: all, reviewed, and waiting for review.", ["state"], **options)
        self._drift_signals = Gauge("recent", "The mean over the latest full window of images.", ["signal"], **options)
        self._is_drifting = Gauge("drifting", "1 if a recent mean is outside its control limits.", **options)
        self._pending_files = Gauge("hot_folder_waiting", "Files in the hot folder not yet inspected.", **options)

    def record_verdicts(self, results: Iterable[Result]) -> None:
        for result in results:
            self._uploaded_images.labels(result.verdict).inc()

    def update_gauges(self, station: Station) -> None:
        for state, count in station.gallery.get_facets()["counts"].items():
            self._item_counts.labels(state).set(count)
        drift_status = station.get_drift_status()
        self._drift_signals.clear()
        for name, signal in drift_status["signals"].items():
            self._drift_signals.labels(name).set(signal["value"])
        self._is_drifting.set(drift_status["drifting"])
        self._pending_files.set(station.hot_folder.file_watcher.pending_file_count if station.hot_folder else 0)


def create_monitoring_router(station: Station, metrics: ServerMetrics) -> APIRouter:
    router = APIRouter()

    @router.get("/health", responses={503: {"description": "Ingesting a run or polling the hot folder has failed."}})
    async def get_health(response: Response) -> dict[str, bool]:
        is_healthy = not station.problems
        response.status_code = 200 if is_healthy else 503
        return {"healthy": is_healthy, "model": station.model is not None}

    @router.get("/metrics", response_class=Response)
    def get_metrics() -> Response:
        """Get the metrics in the Prometheus text format."""
        metrics.update_gauges(station)
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router
