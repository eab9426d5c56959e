"""`POST /api/inspect`. The queue limit is checked before the body is read, so rejected uploads use no memory."""

import asyncio
import base64
import json
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from fastapi import APIRouter, HTTPException, Request, Response
from starlette.datastructures import UploadFile

from waferlens.core.concurrency import get_core_count
from waferlens.core.errors import UsageError
from waferlens.core.result import Result
from waferlens.formats.images import list_pages
from waferlens.formats.masks import MASKS_DIRECTORY, encode_maps
from waferlens.inference.pipeline import PixelBudget
from waferlens.predictors.model import Model
from waferlens.predictors.recipe import Recipe
from waferlens.server.monitoring import ServerMetrics
from waferlens.station.station import Station

_MAX_PAGES_PER_UPLOAD = 1000
_UPLOAD_TIMEOUT_SECONDS = 120
_MAX_IN_MEMORY_BYTES = 1 << 20  # a larger upload is spooled to disk

_FILE_SCHEMA = {"type": "string", "format": "binary"}
_FORM_SCHEMA = {"type": "object", "required": ["file"], "properties": {"file": _FILE_SCHEMA, "reference": _FILE_SCHEMA}}
_OPENAPI_REQUEST_BODY = {
    "required": True,
    "content": {"multipart/form-data": {"schema": _FORM_SCHEMA}, "application/octet-stream": {"schema": _FILE_SCHEMA}},
}
_OPENAPI_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"description": "`results` has one object per page, with the fields of results.jsonl."},
    413: {"description": "The upload exceeds the size limit."},
    429: {"description": "The queue is full; try again after Retry-After seconds."},
    503: {"description": "No model is in use."},
}


def create_upload_router(station: Station, metrics: ServerMetrics, queue_size: int) -> APIRouter:
    router = APIRouter()
    pixel_budget = PixelBudget()
    executor = ThreadPoolExecutor(2 * get_core_count())
    active_upload_count = 0

    def inspect_files(
        model: Model | Recipe, files: dict[str, BinaryIO], name: str, settings: dict[str, Any], include_masks: bool
    ) -> bytes:
        """Return the JSON response body. Runs in a worker thread."""
        with tempfile.TemporaryDirectory() as directory:
            for field_name, file in files.items():  # the client's file name is never used as a path
                with Path(directory, field_name).open("wb") as output_file:
                    file.seek(0)
                    shutil.copyfileobj(file, output_file)
            pages = list(islice(list_pages(f"{directory}/file"), _MAX_PAGES_PER_UPLOAD + 1))
            if len(pages) > _MAX_PAGES_PER_UPLOAD:
                raise HTTPException(413, f"The upload exceeds the limit of {_MAX_PAGES_PER_UPLOAD} pages.")
            reference_path = f"{directory}/reference" if "reference" in files else None
            pipeline = model.create_pipeline(settings, reference_path, use_all_threads=active_upload_count == 1)
            results = [pipeline.run(page, pixel_budget) for page in pages]
        metrics.record_verdicts(results)
        station.drift_monitor.record_results(model.identity, results)
        serialized_results = [_serialize_result(result, name, directory, include_masks) for result in results]
        return json.dumps({"model": model.identity, "results": serialized_results}).encode()

    @router.post("/api/inspect", openapi_extra={"requestBody": _OPENAPI_REQUEST_BODY}, responses=_OPENAPI_RESPONSES)
    async def inspect_upload(
        request: Request,
        name: str = "upload",
        pixel_size: str | None = None,
        min_score: float | None = None,
        masks: bool = False,
    ) -> Response:
        """Inspect one image file, sent as the body or as the form field `file`."""
        nonlocal active_upload_count
        model = station.model
        if model is None:
            raise HTTPException(503, "No model is in use; start the server with --model.")
        if active_upload_count >= queue_size:
            metrics.refused_uploads.inc()
            raise HTTPException(429, f"The queue is full (--queue {queue_size}). Try again.", {"Retry-After": "1"})
        overrides = {"pixel_size": pixel_size, "min_score": min_score}
        settings = {key: value for key, value in overrides.items() if value is not None}
        files: dict[str, BinaryIO] = {}
        start_time = time.monotonic()
        active_upload_count += 1
        metrics.queued_uploads.inc()
        try:
            async with asyncio.timeout(_UPLOAD_TIMEOUT_SECONDS):
                file_name = await _receive_files(request, files)
            future = executor.submit(inspect_files, model, files, file_name or name, settings, masks)
            response_body = await asyncio.wrap_future(future)
        except TimeoutError:
            raise HTTPException(408, f"The upload timed out after {_UPLOAD_TIMEOUT_SECONDS} seconds.") from None
        finally:
            active_upload_count -= 1
            metrics.queued_uploads.dec()
            for file in files.values():
                file.close()
        metrics.upload_seconds.observe(time.monotonic() - start_time)
        return Response(response_body, media_type="application/json")

    return router


async def _receive_files(request: Request, files: dict[str, Any]) -> str | None:
    """Add the uploaded files to `files` by field name, and return the client's file name if it sent one.

    The caller closes `files`, also if this function raises.
    """
    if not request.headers.get("content-type", "").startswith("multipart/"):
        files["file"] = tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES)  # noqa: SIM115
        async for chunk in request.stream():
            files["file"].write(chunk)
        return None
    form = await request.form(max_files=2, max_fields=0)
    fields = form.multi_items()
    uploads = {name: value for name, value in fields if name in ("file", "reference") and isinstance(value, UploadFile)}
    files |= {name: upload.file for name, upload in uploads.items()}
    if "file" not in uploads or len(uploads) < len(fields):
        raise UsageError("Send one image as the form field `file`, and at most one as `reference`.")
    return uploads["file"].filename


def _serialize_result(result: Result, name: str, temporary_directory: str, include_mask: bool) -> dict[str, Any]:
    """Convert `result` to its JSON fields, with `name` as its image and without any temporary path."""
    reason = result.reason.replace(f"{temporary_directory}/", "") if result.reason else result.reason
    fields = replace(result, image=name, reference=None, reason=reason).to_dict()
    if include_mask:
        mask_png = encode_maps(result, False).get(MASKS_DIRECTORY)
        fields["mask_png"] = base64.b64encode(mask_png).decode() if mask_png else None
    return fields
