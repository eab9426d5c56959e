"""The HTTP routes for retraining, promotion, rollback and export."""

from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Path
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field

from waferlens.server.review_routes import AuthorBody, PathId
from waferlens.station.exports import EXPORTS_DIRECTORY, ExportType, create_export
from waferlens.station.page_state import get_model_overview
from waferlens.station.station import Station


class RetrainingBody(AuthorBody):
    minutes: float = Field(default=5, gt=0, le=1440)


class ExportBody(BaseModel):
    kind: ExportType


def create_model_router(station: Station) -> APIRouter:
    router = APIRouter(prefix="/api")

    @router.get("/models")
    def get_models() -> dict[str, Any]:
        """Get the current model, the promotion history, and the retrainings with their metrics."""
        return get_model_overview(station)

    @router.post("/trainings", status_code=202)
    def start_retraining(body: RetrainingBody) -> dict[str, int]:
        return {"id": station.start_retraining(body.author, body.minutes)}

    @router.post("/trainings/{job_id}/promote")
    def promote_model(job_id: PathId, body: AuthorBody) -> dict[str, Any]:
        model_path = station.retraining_jobs.get_model_path(job_id)
        station.model_registry.promote_model(model_path, body.author)
        return get_model_overview(station)

    @router.post("/rollback")
    def roll_back_model(body: AuthorBody) -> dict[str, Any]:
        station.model_registry.roll_back(body.author)
        return get_model_overview(station)

    @router.post("/exports")
    def write_export(body: ExportBody) -> dict[str, Any]:
        directory, notes = create_export(station, body.kind)
        return {"folder": str(directory), "download": f"/api/exports/{directory.name}.zip", "notes": notes}

    @router.get("/exports/{name}.zip", response_class=FileResponse)
    def download_export(name: Annotated[str, Path(pattern=r"^[a-z_0-9]+$", max_length=80)]) -> FileResponse:
        path = station.workspace / EXPORTS_DIRECTORY / f"{name}.zip"
        if not path.is_file():
            raise HTTPException(404, f"The export {path.name} does not exist.")
        return FileResponse(path, filename=path.name)

    return router
