"""Building the FastAPI application and running it with uvicorn."""

import gc
import os
import socket
import sqlite3
import threading
from importlib.metadata import version
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.requests import ClientDisconnect

from waferlens.core.errors import DISK_FULL_ERRNOS, InputError, UsageError, WaferLensError
from waferlens.core.progress import print_note
from waferlens.formats.storage import create_output_directory, lock_directory
from waferlens.server.model_routes import create_model_router
from waferlens.server.monitoring import ServerMetrics, create_monitoring_router
from waferlens.server.review_routes import create_review_router
from waferlens.server.security import SecurityMiddleware, is_loopback
from waferlens.server.upload_routes import create_upload_router
from waferlens.station.database import escape_surrogates
from waferlens.station.station import Station

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_WAFER_MAP_SCRIPT = Path(__file__).parents[1] / "report" / "templates" / "wafer_map.js"
_MIN_TOKEN_LENGTH = 16
_MAX_CONNECTIONS = 512
_HANDLED_ERRORS = (WaferLensError, OSError, sqlite3.OperationalError, RequestValidationError, ClientDisconnect)


def create_app(station: Station, token: str | None = None, queue_size: int = 32, upload_mb: float = 100) -> FastAPI:
    # FastAPI's documentation pages load their scripts from the internet, so only openapi.json is served.
    app = FastAPI(title="WaferLens", version=version("waferlens"), docs_url=None, redoc_url=None)
    metrics = ServerMetrics()
    app.include_router(create_upload_router(station, metrics, queue_size))
    app.include_router(create_review_router(station))
    app.include_router(create_model_router(station))
    app.include_router(create_monitoring_router(station, metrics))
    app.add_api_route("/", lambda: FileResponse(_STATIC_DIRECTORY / "index.html"), include_in_schema=False)
    app.add_api_route("/static/wafer_map.js", lambda: FileResponse(_WAFER_MAP_SCRIPT), include_in_schema=False)
    app.mount("/static", StaticFiles(directory=_STATIC_DIRECTORY))
    for error_type in _HANDLED_ERRORS:
        app.add_exception_handler(error_type, _create_error_response)
    app.add_middleware(SecurityMiddleware, token=token, max_upload_bytes=round(upload_mb * 2**20))
    return app


def serve(
    workspace: str | Path,
    *,
    host: str = "127.0.0.1",
    port: int = 8765,
    token: str | None = None,
    queue: int = 32,
    upload_mb: float = 100,
    **options: Any,
) -> None:
    """Run the review page, the API and any hot folder until interrupted. `options` are those of `waferlens serve`."""
    token = token or os.environ.get("WAFERLENS_TOKEN") or None
    _check_token(token, host)
    if queue < 1:
        raise UsageError(f"--queue must be greater than 0, but is {queue}.")
    if not upload_mb > 0:  # also rejects NaN
        raise UsageError(f"--upload-mb must be greater than 0, but is {upload_mb}.")
    listener = _create_listener(host, port)
    create_output_directory(Path(workspace), (), overwrite=True)
    with listener, lock_directory(Path(workspace), ".serving"):
        station = Station(workspace, **options)
        app = create_app(station, token, queue, upload_mb)
        station.ingest_runs()
        stop_event = threading.Event()
        threading.Thread(target=station.run_polling_loop, args=[stop_event], daemon=True).start()
        gc.freeze()  # otherwise a full collection would traverse all imported objects during a request
        url_host = f"[{host}]" if ":" in host else host
        bound_port = listener.getsockname()[1]
        print_note(f"The review page is at http://{url_host}:{bound_port}/")
        print_note(f"The model in use is {station.model.path}." if station.model else "No model is in use.")
        try:
            config = uvicorn.Config(app, log_level="error", limit_concurrency=_MAX_CONNECTIONS, ws="none")
            uvicorn.Server(config).run([listener])
        finally:
            stop_event.set()


def _check_token(token: str | None, host: str) -> None:
    if token is None and not is_loopback(host):
        raise UsageError(
            f"--host {host} accepts connections from other computers, so it requires a token of at least "
            f"{_MIN_TOKEN_LENGTH} ASCII characters. Set WAFERLENS_TOKEN, or pass --token."
        )
    if token and (len(token) < _MIN_TOKEN_LENGTH or not token.isascii()):
        raise UsageError(
            f"The token (WAFERLENS_TOKEN or --token) must have at least {_MIN_TOKEN_LENGTH} characters, all ASCII."
        )


def _create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise UsageError(f"Cannot listen on {host}, port {port}: {error}. Choose another port with --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _create_error_response(_request: Request, error: Exception) -> JSONResponse:
    detail = str(error)
    if isinstance(error, RequestValidationError):
        status_code = 422
        detail = "; ".join(map(_format_validation_error, error.errors()))
    elif isinstance(error, OSError | sqlite3.OperationalError):
        if getattr(error, "errno", None) in DISK_FULL_ERRNOS or "disk" in detail:
            status_code = 507
            detail = f"Nothing was saved; the disk may be full: {error}"
        else:
            status_code = 503
    elif isinstance(error, InputError):
        status_code = 404
    else:
        status_code = 400
    return JSONResponse({"detail": escape_surrogates(detail)}, status_code)


def _format_validation_error(error: dict[str, Any]) -> str:
    field_path = ".".join(map(str, error["loc"][1:]))  # loc[0] is "body", "query" or "path"
    return f"{field_path}: {error['msg']}"
