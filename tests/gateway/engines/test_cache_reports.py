"""What an engine says of its prefix cache: on vLLM's /metrics, and over the link."""

import asyncio
from types import SimpleNamespace

import pytest

from gateway.engines import vllm_http, vllm_metrics
from gateway.engines.base import CacheReport, Delta
from gateway.engines.link import LinkEngine
from gateway.engines.link_messages import Step
from gateway.engines.report_sum import ReportSum
from gateway.engines.vllm_metrics import MAX_PAGE_BYTES, MetricsPage
from harness.prefix_cache import PrefixCache
from harness.scripted import CUT, HANG
from tests.gateway.engines.peers import (
    ask,
    encode,
    http_engine,
    ids_of,
    opened,
    report_when,
    scripted_link,
    short_passes,
)
from tests.support.sse import generate

PROMPT = list(range(4, 104))


def rank(number, caching="True", size="4096"):
    """The lines of one rank, among others that have nearly their names."""
    labels = f'{{engine="{number}",model_name="a}} \\"b\\" 7"}}'
    config = f'enable_prefix_caching="{caching}",engine="{number}",kv_cache_size_tokens="{size}"'
    return (
        f'vllm:cache_config_info{{cpu_kv_cache_size_tokens="9",{config},skip="[]"}} 1.0\n'
        "# HELP vllm:prompt_tokens_total Tokens.\n"
        f"vllm:prompt_tokens_total{labels} 1.5e+06\n"
        f"vllm:prompt_tokens_created{labels} 1.7e+09\n"
        f"vllm:prompt_tokens_by_source_total{labels} 11\n"
        f"vllm:prompt_tokens_cached_total{labels} 300\n"
        f"vllm:prompt_tokens_cached_by_source_total{labels} 13\n"
        f"vllm:num_requests_waiting_by_reason{labels} 17\n"
        f"vllm:num_requests_waiting{labels} 2.0\n"
        f"vllm:num_requests_running{labels} 3 1700000000000\n"
    ).encode()


def read(page, piece=1 << 16):
    reader = MetricsPage()
    for start in range(0, len(page), piece):
        reader.feed(page[start : start + piece])
    return reader.finish()


@pytest.fixture(autouse=True)
def _checks_may_come_in_a_row(monkeypatch):
    monkeypatch.setattr(vllm_metrics, "_OFTEN_SECONDS", 0)


async def check(engine, times=1):
    """Health checks, each of which must pass, with the reading that each one starts."""
    for _ in range(times):
        assert await engine.is_healthy()
        await engine._metrics_query


@pytest.mark.parametrize("piece", [1, 7, 1 << 16])
@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
def test_ranks_are_summed_however_the_page_is_cut(piece, ending):
    page = (rank(0) + rank(1)).strip().replace(b"\n", ending)
    assert read(page, piece) == CacheReport(8192, 3_000_000, 600, 10)


def test_a_cache_that_two_api_servers_state_counts_once():
    again = rank(0).splitlines(keepends=True)[0].replace(b"[]", b"other")
    assert read(rank(0) + again).capacity == 4096


@pytest.mark.parametrize("config", [{"caching": "False"}, {"size": "None"}])
def test_no_prefix_caching_or_no_size_is_no_capacity(config):
    assert read(rank(0, **config)) == CacheReport(0, 1_500_000, 300, 5)


ODD_PAGES = {
    "missing": 404,
    "guarded": 401,
    "cut": CUT,
    "silent": HANG,
    "statistics off": b"process_open_fds 30\n",
    "binary": bytes(range(256)),
    "not a number": rank(0).replace(b" 300", b" NaN"),
    "negative": rank(0).replace(b" 300", b" -1"),
    "too great": rank(0, size="9" * 400),
    "a long line": rank(0) + b"#" * (1 << 18),
    "huge": rank(0) + (b"#" * 1023 + b"\n") * (MAX_PAGE_BYTES >> 10),
}


@pytest.mark.parametrize("name", ODD_PAGES)
def test_an_odd_page_is_no_report_and_is_then_rarely_asked_for(new_engine, monkeypatch, name):
    server = new_engine()
    server.metrics = rank(0)

    async def run():
        async with http_engine(server.url) as engine:
            await check(engine)
            good, server.metrics = engine.cache_report(), ODD_PAGES[name]
            monkeypatch.setattr(vllm_metrics, "_RARELY_SECONDS", 1e6)
            if name == "silent":
                monkeypatch.setattr(vllm_metrics, "_TIMEOUT_SECONDS", 0.02)
            await check(engine, 2)
            assert engine.cache_report() is good is not None
            await check(engine)
            asked = engine._metrics_query
            await check(engine, 3)
            assert engine.cache_report() is None and engine._metrics_query is asked

            monkeypatch.undo()
            monkeypatch.setattr(vllm_metrics, "_RARELY_SECONDS", 0)
            server.metrics = rank(0)
            assert await report_when(engine) == good

    asyncio.run(run())


def test_a_silent_page_delays_no_health_check_and_is_asked_for_once(new_engine, monkeypatch):
    monkeypatch.setattr(vllm_metrics, "_TIMEOUT_SECONDS", 600)
    server = new_engine()
    server.metrics = HANG

    async def run():
        async with http_engine(server.url) as engine, asyncio.timeout(60):
            while not server.scrapes:
                assert await engine.is_healthy()
            assert all([await engine.is_healthy() for _ in range(5)])

    asyncio.run(run())
    assert server.scrapes == 1


def test_the_page_of_many_ranks_does_not_hold_the_loop(new_engine):
    server = new_engine()
    server.metrics = b"".join(map(rank, range(10_000)))

    async def run():
        async with http_engine(server.url) as engine, short_passes():
            return await report_when(engine)

    assert asyncio.run(run()).capacity == 10_000 * 4096


def test_an_idle_engine_is_rarely_read_and_a_busy_one_at_each_check(new_engine, monkeypatch):
    monkeypatch.setattr(vllm_metrics, "_RARELY_SECONDS", 1e6)
    server = new_engine(cache=PrefixCache(1024))

    async def run():
        async with http_engine(server.url) as engine:
            engine.last_output -= vllm_http._IDLE_SECONDS
            await check(engine, 3)
            assert server.scrapes == 1
            for name in "ab":
                await ask(engine, name, PROMPT)
            first = await report_when(engine, lambda now: now == CacheReport(1024, 200, 96, 0))
            await check(engine)
            assert engine.cache_report() == first
            assert engine.cache_report() is not first

    asyncio.run(run())


def test_a_report_can_be_asked_for_between_checks_but_not_too_often(new_engine, monkeypatch):
    server = new_engine(cache=PrefixCache(1024))

    async def run():
        async with http_engine(server.url) as engine:
            for least_seconds, scrapes in (0, 1), (0, 2), (1e6, 2):
                monkeypatch.setattr(vllm_metrics, "_OFTEN_SECONDS", least_seconds)
                engine.refresh_report()
                await engine._metrics_query
                assert server.scrapes == scrapes

    asyncio.run(run())


class Reporter(SimpleNamespace):
    __hash__ = object.__hash__

    def cache_report(self):
        return self.report


def test_a_sum_grows_only_by_work_as_engines_come_and_go():
    one, two = (Reporter(report=CacheReport(100, n, n // 2, 1)) for n in (10, 5000))
    reports = ReportSum()
    assert reports.read([]) is None
    assert reports.read([one]) is reports.read([one]) == CacheReport(100, 10, 5, 1)
    assert reports.read([one, two]) == CacheReport(200, 10, 5, 2)
    one.report, two.report = CacheReport(100, 0, 0, 0), CacheReport(100, 5030, 2520, 4)
    assert reports.read([one, two]) == CacheReport(200, 40, 25, 4)
    assert reports.read([one, two, Reporter(report=None)]) is None
    one.report = CacheReport(100, 8, 1, 0)
    assert reports.read([one]) == CacheReport(100, 48, 26, 0)


def test_an_idle_gateway_learns_the_sum_of_the_work_for_others(new_engine, new_gateway):
    servers = [new_engine(cache=PrefixCache(1024, stated=size)) for size in (1000, 2000)]
    back = new_gateway(servers)

    async def run():
        async with opened(LinkEngine, back.url) as link:
            assert await report_when(link) == CacheReport(3000, 0, 0, 0)
            opened_at = link.last_output
            for _ in range(2):
                generate(back, prompt=PROMPT, max_tokens=1)
            await report_when(link, lambda report: report == CacheReport(3000, 200, 96, 0))
            assert link.last_output == opened_at

    asyncio.run(run())


@pytest.mark.parametrize("last", [[None, []], [None, [], {"capacity": -1}], [None, [], "odd"]])
def test_a_report_is_withdrawn_or_unreadable_and_the_link_serves_on(last):
    async def run():
        async with scripted_link() as (link, peer):
            await peer.send_bytes(encode(Step(None, [], CacheReport(1, 2, 0, 0))))
            reply = ask(link, "a", [5])
            await peer.send_bytes(
                encode([None, [["a", [7], "stop"]]])
            )  # As an earlier engine does.
            assert ids_of(await reply) == [7] and link.cache_report() == CacheReport(1, 2, 0, 0)
            reply = ask(link, "b", [5])
            await peer.send_bytes(encode(last))
            await peer.send_bytes(encode(Step(None, [Delta("b", [8], "stop")])))
            assert ids_of(await reply) == [8] and link.cache_report() is None

    asyncio.run(run())
