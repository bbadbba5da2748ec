import codecs
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.servers import MODEL

BYTE_FALLBACK = "mistral"


@pytest.fixture(scope="module", params=[MODEL, BYTE_FALLBACK])
def tokenizer(request, load, mistral_folder):
    return load(mistral_folder if request.param == BYTE_FALLBACK else request.param)


def naive(tokenizer, prompt, output, stops, min_tokens, skip):
    """The text so far after each id, then the final text, by decoding everything again each time."""

    def decode(ids, final):
        kept = [i for i in ids if not (skip and i in tokenizer.special_ids)]
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return decoder.decode(b"".join(map(tokenizer.token_bytes, kept)), final)

    start = len(decode(prompt, False))
    released, seen = [], 0
    steps = [(count, False) for count in range(1, len(output) + 1)] + [(len(output), True)]
    for count, final in steps:
        text = decode(prompt + output[:count], final)[start:]
        for end in range(seen + 1, len(text) + 1) if count > min_tokens else ():
            if matches := [stop for stop in stops if text[:end].endswith(stop)]:
                stop = max(matches, key=len)
                return [*released, text[: end - len(stop)]], stop
        seen = len(text)
        open_ = [k for stop in stops for k in range(len(stop)) if text.endswith(stop[:k])]
        released.append(text if final else text[: len(text) - max(open_, default=0)])
    return released, None


@given(data=st.data())
def test_each_character_leaves_at_the_earliest_id(tokenizer, data):
    fragments = [tokenizer.byte_ids[b] for b in "철🫠é\ufffdab \n".encode()]
    words = tokenizer.encode("ab ba aab 철수", add_special_tokens=False)
    odd = [tokenizer.eos_id, tokenizer.vocab_size + 5]
    some_ids = st.lists(
        st.sampled_from(fragments + words + odd) | st.integers(0, tokenizer.vocab_size), max_size=24
    )
    prompt = words[:1] + data.draw(some_ids)
    output = data.draw(some_ids)
    stops = data.draw(st.lists(st.text("ab 철\ufffd", min_size=1, max_size=4), max_size=3))
    min_tokens, skip = data.draw(st.integers(0, 4)), data.draw(st.booleans())

    stream = tokenizer.stream(prompt, stop=stops, min_tokens=min_tokens, skip_special_tokens=skip)
    text, got = "", []
    for token_id in output:
        got.append(text := text + stream.push(token_id))
        if stream.stopped:
            break
    else:
        got.append(text + stream.flush())
    assert (got, stream.stopped) == naive(tokenizer, prompt, output, stops, min_tokens, skip)


@given(data=st.data(), skip=st.booleans())
def test_decode_equals_a_stream(tokenizer, data, skip):
    ids = data.draw(st.lists(st.integers(0, 400) | st.integers(0, tokenizer.vocab_size + 999)))
    stream = tokenizer.stream(skip_special_tokens=skip)
    text = "".join(map(stream.push, ids)) + stream.flush()
    assert tokenizer.decode(ids, skip_special_tokens=skip) == text


def test_a_split_character_streams_whole(tokenizer):
    stream = tokenizer.stream()
    deltas = [stream.push(tokenizer.byte_ids[byte]) for byte in "철".encode()]
    assert deltas == ["", "", "철"]


def test_a_negative_id_is_refused(tokenizer):
    stream = tokenizer.stream()
    stream.push(tokenizer.byte_ids[65])
    for call in (stream.push, tokenizer.token_bytes):
        with pytest.raises(ValueError, match="negative"):
            call(-1)


def test_nothing_follows_a_stop(tokenizer):
    stream = tokenizer.stream(stop="END")
    assert "".join(map(stream.push, tokenizer.encode("the END of it"))) + stream.flush() == "the "


def test_an_empty_stop_is_refused(tokenizer):
    with pytest.raises(ValueError, match="empty"):
        tokenizer.stream(stop=[""])


def test_stray_bytes_are_never_held(tokenizer):
    stream = tokenizer.stream()
    assert {stream.push(tokenizer.byte_ids[0x80]) for _ in range(100_000)} == {"\ufffd"}


@pytest.mark.shared
def test_recorded_cases(data, load):
    cases = [json.loads(line) for line in (data / "detok-cases.jsonl").read_text().splitlines()]
    assert cases
    for case in cases:
        name = case["tokenizer"]
        stream = load(name if "/" in name else data / "tokenizers" / name).stream(
            case["prompt_ids"],
            skip_special_tokens=case["skip_special_tokens"],
            stop=case.get("stop", ()),
        )
        text = "".join(map(stream.push, case["output_ids"])) + stream.flush()
        assert text == case["text"], case["name"]


@pytest.mark.shared
def test_llama2_korean(data, load):
    tokenizer = load(data / "tokenizers/llama2")
    ids = [1, 29871, 239, 181, 163, 30970, 31197, 31081]
    assert tokenizer.encode("철수라는") == ids
    assert list(map(tokenizer.stream().push, ids)) == ["", "", "", "", "철", "수", "라", "는"]
    assert tokenizer.token_bytes(239) == b"\xec"
