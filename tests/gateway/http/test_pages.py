"""What the server sends for its two pages. tests/clients/test_browser.py uses them in a browser."""

import re

import pytest


@pytest.mark.parametrize("path", ["/", "/docs"])
def test_a_page_loads_only_our_own_files(gateway, path):
    page = gateway.http.get(path)
    assert page.headers["content-security-policy"].startswith("default-src 'self';")
    assert "unsafe" not in page.headers["content-security-policy"]
    links = set(re.findall(r'<(?:script|link)[^>]* (?:src|href)="([^"]*)"', page.text))
    files = links - {"data:,"}
    assert len(files) >= 2
    for file in files:
        assert file.startswith("static/")
        reply = gateway.http.get(file)
        kind = "css" if file.endswith(".css") else "javascript"
        assert reply.status_code == 200 and kind in reply.headers["content-type"]
        again = gateway.http.get(file, headers={"if-none-match": reply.headers["etag"]})
        assert (again.status_code, again.content) == (304, b"")


@pytest.mark.parametrize("name", ["", "__init__.py", "..%2fapp.py", "missing.js"])
def test_no_other_file_is_served(gateway, name):
    reply = gateway.http.get(f"/static/{name}")
    assert (reply.status_code, reply.json()["error"]["code"]) == (404, "not_found")
