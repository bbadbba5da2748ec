"""Reading what a gateway in memory has billed."""

from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

KINDS = ("prompt_tokens", "cached_tokens", "completion_tokens")


def capture_log(gateway):
    """The list that gets the lines of its request log from now on."""
    lines = []
    gateway.parts.request_log.add = lines.append
    return lines


def samples(gateway, *names):
    """The samples of these metrics, as Prometheus would read them."""
    text = gateway.call(gateway.parts.metrics.render).decode()
    wanted = "\n".join(line for line in text.splitlines() if line.startswith(names))
    return [each for family in text_string_to_metric_families(wanted) for each in family.samples]


def counted(gateway):
    """The token counters, by team, model and kind."""
    names = {f"tokenwire_{kind}_total": kind for kind in KINDS}
    found = samples(gateway, *names)
    return +Counter({(s.labels["team"], s.labels["model"], names[s.name]): s.value for s in found})


def logged(lines):
    """The same, from the request log."""
    sums = Counter()
    for line in lines:
        for kind in KINDS:
            sums[line.get("team", ""), line.get("model"), kind] += line.get(kind, 0)
    return +sums
