"""The pages that a browser loads. They need no key."""

from __future__ import annotations

from pathlib import Path

from fastapi import Request, Response
from fastapi.responses import FileResponse

from gateway.api.routing import make_router

router = make_router("pages")

_STATIC = Path(__file__).parents[2] / "static"
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def is_page(path: str) -> bool:
    return path in ("/", "/playground.css", "/playground.js", "/docs", "/openapi.json")


@router.get("/", include_in_schema=False)
@router.get("/playground.css", include_in_schema=False)
@router.get("/playground.js", include_in_schema=False)
async def playground(request: Request) -> Response:
    name = request.scope["path"].strip("/") or "playground.html"
    return FileResponse(_STATIC / name, headers=_PAGE_HEADERS)
