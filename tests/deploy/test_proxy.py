import ssl
import time
from itertools import pairwise

import httpx
import pytest

from harness.scripted import paced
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
    engine.script = paced([5, 6, 7, 8, 9], 0.3)
    trust = ssl.create_default_context(cafile=certificate[0])
    with (
        Process(["nginx", "-c", tmp_path / "nginx.conf"], port) as nginx,
        httpx.Client(base_url=f"https://127.0.0.1:{port}", verify=trust, trust_env=False) as client,
    ):
        eventually(nginx.status)
        with client.stream(
            "POST", "/v1/generate", json={"prompt": "a", "max_tokens": 5}
        ) as response:
            arrivals = [
                time.monotonic() for event in read_events(response) if set(event) == {"data"}
            ]
    assert [later - earlier > 0.1 for earlier, later in pairwise(arrivals)] == [True] * 4
