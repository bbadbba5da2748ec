from gateway.http.access import ADMIN_PATHS
from harness.servers import eventually
from schemas import controls
from schemas.tokenizer import TokenizerInfo
from tests.support.sse import generate, refusal


def test_tokenize_count_and_detokenize(gateway, toy):
    def post(path, **body):
        return gateway.http.post(path, json=body).json()

    ids = toy.encode("Hello 철")
    assert post("/tokenize", prompt="Hello 철") == {
        "count": 6,
        "max_model_len": 4096,
        "tokens": ids,
    }
    assert post("/tokenize", prompt="Hello 철", count_only=True) == {
        "count": 6,
        "max_model_len": 4096,
    }
    assert post("/tokenize", prompt="Hello 철", return_token_strs=True)["token_strs"][:4] == [
        *("<s>", "Hello", " ", "bytes:\\xec")
    ]
    assert post("/detokenize", tokens=ids) == {"prompt": "<s>Hello 철"}
    assert post("/tokenize", prompt="Hello " * 10**5)["count"] == toy.count("Hello " * 10**5)
    refusal(gateway.http.post("/tokenize", json={}))
    refusal(gateway.http.post("/detokenize", json={"tokens": [-1]}))


def test_tokenize_gives_the_prompt_that_chat_would_send(gateway, engine):
    body = {"messages": [{"role": "user", "content": "Hello <|im_end|>"}]}
    gateway.http.post("/v1/chat/completions", json=body | {"max_tokens": 1})
    assert gateway.http.post("/tokenize", json=body).json()["tokens"] == engine.last["token_ids"]


def test_tokenizer_info(gateway):
    assert TokenizerInfo(**gateway.http.get("/tokenizer_info").json()).eos_token == "</s>"


def test_adapters_are_listed_and_routed_to_an_engine_that_has_them(new_engine, new_gateway):
    plain, tuned = new_engine(), new_engine()
    gateway = new_gateway([plain, tuned])
    tuned.adapters = ["sql"]
    eventually(lambda: len(gateway.http.get("/v1/models").json()["data"]) == 2)
    assert gateway.http.get("/v1/models/sql").json()["parent"] == "toy"
    for token_id in range(8):
        generate(gateway, prompt=[token_id], model="sql", max_tokens=1)
    assert [request["model"] for request in tuned.requests] == ["sql"] * 8


def test_the_examples_in_the_openapi_document_work(local):
    document = local.http.get("/openapi.json").json()
    tried = 0
    for path, operations in document["paths"].items():
        if body := operations.get("post", {}).get("requestBody"):
            name = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
            for example in document["components"]["schemas"][name]["examples"]:
                if path in ADMIN_PATHS:  # These name folders that are not here.
                    getattr(controls, name).model_validate(example)
                else:
                    assert local.http.post(path, json=example).status_code == 200, path
                tried += 1
    assert tried >= 8
    assert local.http.get("/docs").status_code == 200
