import ssl

import httpx
import pytest

from harness.servers import Process, eventually, free_port
from tests.support.sse import read_events

pytestmark = pytest.mark.tools


def test_nginx_with_tls_and_gzip_holds_no_token_back(gateway, engine, certificate, tmp_path):
    port = free_port()
    (tmp_path / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid {tmp_path}/pid; error_log stderr; events {{}}
        http {{
            access_log off; gzip on; gzip_types text/event-stream; gzip_min_length 0;
            server {{
                listen 127.0.0.1:{port} ssl;
                ssl_certificate {certificate[0]}; ssl_certificate_key {certificate[1]};
                location / {{ proxy_pass {gateway.url}; }}
            }}
        }}""")
    arrived = []

    def script(body):
        """Each token waits until the client has the one before it."""
        for count, token_id in enumerate([5, 6, 7, 8, 9]):
            while len(arrived) < count:
                yield 0.01
            yield token_id

    engine.script = script
    trust = ssl.create_default_context(cafile=certificate[0])
    with (
        Process(["nginx", "-c", tmp_path / "nginx.conf"], port) as nginx,
        httpx.Client(base_url=f"https://127.0.0.1:{port}", verify=trust, trust_env=False) as client,
    ):
        eventually(nginx.status)
        body = {"prompt": "a", "max_tokens": 5}
        with client.stream("POST", "/v1/generate", json=body, timeout=30) as response:
            for event in read_events(response):
                arrived += event.get("data", {}).get("token_ids", [])
    assert arrived == [5, 6, 7, 8, 9]
