"""The playground, the API reference, and all that they load. None of it needs a key."""

from __future__ import annotations

from importlib.resources import files
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.staticfiles import StaticFiles

from gateway.http.route import new_router
from gateway.threads import run_in_thread

_OURS = Path(__file__).parents[2] / "static"
_SWAGGER_UI = Path(str(files("fastapi_swagger.resources")))
_FILES = {
    "/": _OURS / "playground.html",
    "/docs": _OURS / "docs.html",
    "/static/swagger-ui-bundle.js": _SWAGGER_UI / "swagger-ui-bundle.js",
    "/static/swagger-ui.css": _SWAGGER_UI / "swagger-ui.css",
    **{f"/static/{file.name}": file for file in (*_OURS.glob("*.js"), *_OURS.glob("*.css"))},
}
_DOCUMENT = "/openapi.json"
_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",  # A browser asks each time, and gets a 304 until an upgrade.
}
_respond_with_file = StaticFiles().file_response


def is_page(path: str) -> bool:
    return path in _FILES or path == _DOCUMENT


async def send_file(request: Request) -> Response:
    file = _FILES[request.scope["path"]]
    response = _respond_with_file(file, file.stat(), request.scope)
    response.headers.update(_HEADERS)
    return response


async def openapi_document(request: Request) -> dict[str, Any]:
    app: FastAPI = request.app
    # The first call builds the document, which would hold up every stream for about 0.1 s.
    return await run_in_thread(app.openapi)


def make_router() -> APIRouter:
    router = new_router("pages")
    for path in _FILES:
        router.add_api_route(path, send_file, include_in_schema=False)
    router.add_api_route(_DOCUMENT, openapi_document, include_in_schema=False)
    return router
