from gateway.serving.ignored import ignored_header
from schemas.base import OpenSchema, ignored_fields


class Item(OpenSchema):
    text: str = ""


class Body(OpenSchema):
    items: list[Item]
    options: Item | None = None


def test_unknown_fields_are_named_once_by_their_path():
    body = {"a": 1, "none": None, "items": [{"b": 1}, {"b": 2, "text": ""}], "options": {"c": {}}}
    assert ignored_fields(Body.model_validate(body)) == ["a", "items[].b", "options.c"]


def test_a_name_stays_text_in_the_header():
    assert ignored_header(["a\r\nset-cookie: b", "철, c"]) == {
        "x-ignored-fields": "a%0D%0Aset-cookie:%20b, %EC%B2%A0%2C%20c"
    }
    assert ignored_header([]) == {}


def test_the_header_is_short_whatever_the_names():
    (value,) = ignored_header([f"{number}{'철' * 999}" for number in range(999)]).values()
    assert len(value) < 1100 and value.endswith(", ...")
