"""/v1/embeddings and /v1/rerank, against a tiny BERT in float64."""

import contextlib
import json
import threading

import anthropic
import numpy as np
import openai
import pytest

import ggpy as gg
from ggpy import llm
from ggpy_tools.server.settings import Access
from tests.llm.embedding import tiny_bert as bert
from tests.measures import nmse
from tests.tools.server.serving import HI, command, serving, wait_until

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
TEXTS, IDS = ["a b", "c", "e d a"], [[2, 4, 5, 3], [2, 6, 3], [2, 8, 7, 4, 3]]


def load(tmp_path_factory, pooling):
    path = bert.gguf_file(tmp_path_factory.mktemp("bert"), pooling)
    return llm.load(path, "numpy", precision="exact")


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    with serving(load(tmp_path_factory, 1), parallel=2, queue=1) as running:
        yield running


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    with serving(load(tmp_path_factory, 4), Access(keys=("none",))) as running:
        yield running


def assert_embeds(rows, texts):
    expected = np.stack([bert.hidden(x).mean(0) for x in texts])
    assert nmse(np.array(rows), expected / np.linalg.norm(expected, axis=1, keepdims=True)) < 1e-9


def refused(call, **body):
    with pytest.raises(openai.BadRequestError) as caught:
        call(**body)
    return caught.value


def rerank(server, **body):
    return server.openai.post("/rerank", body=body, cast_to=object)


def test_the_client_embeds_texts_and_ids_in_both_encodings(embedder):
    # Its strict mode would check the reply before it has decoded the base64.
    client = openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="none", max_retries=0)
    for given, count in ((TEXTS, 3), (IDS, 3), (TEXTS[0], 1), (IDS[0], 1)):
        for reply in (
            client.embeddings.create(model="any", input=given, dimensions=bert.WIDTH),
            embedder.openai.embeddings.create(model="any", input=given, encoding_format="float"),
        ):
            assert_embeds([x.embedding for x in reply.data], TEXTS[:count])
            assert [x.index for x in reply.data] == list(range(count))
            assert (
                reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, IDS[:count]))
            )
    reply = embedder.ask(EMBED, {"input": "a", "encoding_format": "base64"})[1]
    assert isinstance(reply["data"][0]["embedding"], str)


def test_documents_come_back_with_the_best_first(ranker):
    scores = np.array([bert.score("b", x) for x in TEXTS])
    for top_n in (None, 2, 9):
        reply, order = rerank(ranker, query="b", documents=TEXTS, top_n=top_n), np.argsort(-scores)
        assert [x["index"] for x in reply["results"]] == list(order[:top_n])
        found = np.array([x["relevance_score"] for x in reply["results"]])
        assert nmse(found, scores[order[:top_n]]) < 1e-9
        assert reply["usage"] == {"prompt_tokens": 18, "total_tokens": 18}
    assert ranker.ask(RERANK, {"query": "b", "documents": TEXTS})[0] == 401
    assert ranker.ask(RERANK, {}, {"Origin": "http://localhost:3000"})[0] == 403


def test_bad_input_is_refused_and_never_cut(embedder, ranker, monkeypatch):
    def embed(**body):
        return embedder.openai.embeddings.create(model="any", encoding_format="float", **body)

    def rank(**body):
        return rerank(ranker, **{"query": "a", "documents": ["a"]} | body)

    for given in ("", [], [[]], ["a", ""], [1.5], ["a", 1], ["a"] * 2049):
        assert refused(embed, input=given).param == "input"
    assert refused(embed, input="a", dimensions=8).param == "dimensions"
    assert "outside the vocabulary" in refused(embed, input=[len(bert.PIECES)]).message
    for name, value in (("documents", []), ("documents", ["a"] * 2049), ("top_n", -1)):
        assert refused(rank, **{name: value}).param == name
    for error in (
        refused(embed, input=["a", "a " * 79]),
        refused(embed, input=[4] * 81),
        refused(rank, documents=["a " * 77]),
    ):
        assert error.code == "context_length_exceeded"
        assert error.body["message"].endswith("has 81 tokens, and the context is 80")
    monkeypatch.setattr("ggpy_tools.server.apis.embeddings.MOST_TEXT_TOKENS", 80)
    assert embed(input=[4] * 80).usage.total_tokens == 80
    assert "at most 80 tokens" in refused(embed, input=[[4] * 80, [4]]).message


def test_a_model_refuses_the_jobs_of_other_kinds(embedder, ranker, server):
    for each in (embedder, ranker):
        assert refused(each.openai.chat.completions.create, model="a", messages=HI).param == "model"
    for each in (server, ranker):
        assert refused(each.openai.embeddings.create, model="a", input="a").param == "model"
    for each in (server, embedder):
        assert refused(rerank, server=each, query="a", documents=["a"]).param == "model"
    with pytest.raises(anthropic.BadRequestError, match="it is an embedding model") as caught:
        embedder.anthropic.messages.create(model="a", messages=HI, max_tokens=1)
    assert caught.value.body["type"] == "error"
    assert embedder.ask("/tokenize", {"content": "c", "add_special": True})[1]["tokens"] == IDS[1]


def test_requests_share_steps_and_take_turns_while_the_server_answers(embedder, monkeypatch):
    model, gate, sizes = embedder.engine.model, threading.Event(), []

    def run_step(texts, run=model.run_step):
        sizes.append([len(tokens) for tokens, _ in texts])
        assert gate.wait(120)
        return run(texts)

    def send(texts, held):
        connection = stack.enter_context(contextlib.closing(embedder.send(EMBED, {"input": texts})))
        wait_until(lambda: embedder.metric(names) == held)
        return connection

    names = ("llamacpp:requests_processing", "llamacpp:requests_deferred")
    monkeypatch.setattr(model, "run_step", run_step)
    with contextlib.ExitStack() as stack:
        stack.callback(gate.set)
        long, short, leaving = send(["c"] * 258, 1), send(["a b"], 2), send(["e d a"], 3)
        assert embedder.ask(EMBED, {"input": "a"})[0] == 429
        leaving.close()
        wait_until(lambda: embedder.metric(names) == 2)
        gate.set()
        rows = [[x["embedding"] for x in json.load(y.getresponse())["data"]] for y in (long, short)]
    assert sizes == [[3] * 256, [4, 3, 3]]
    assert len(rows[0]) == 258
    assert_embeds([rows[0][0], rows[0][-1], *rows[1]], ["c", "c", "a b"])


def test_a_step_that_fails_is_reported_and_the_next_runs(embedder, monkeypatch):
    def lost(texts):
        raise gg.BackendError("the device is lost")

    with monkeypatch.context() as patch:
        patch.setattr(embedder.engine.model, "run_step", lambda _: np.full((1, 2), np.nan))
        assert embedder.ask(EMBED, {"input": "a", "encoding_format": "base64"})[0] == 500
        patch.setattr(embedder.engine.model, "run_step", lost)
        assert (embedder.ask(EMBED, {"input": "a"})[0], embedder.ask("/health")[0]) == (503, 503)
    assert (embedder.ask("/health")[0], embedder.ask(EMBED, {"input": "a"})[0]) == (200, 200)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_the_command_serves_an_embedding_model(request, tmp_path, workers):
    flags = (
        ["--ray", request.getfixturevalue("ray_cluster"), "--workers", workers] if workers else []
    )
    flags += ["-m", bert.gguf_file(tmp_path, 0), "--pooling", "mean"]
    with command("-b", "numpy", "--precision", "exact", *flags) as (server, process):
        reply = server.openai.embeddings.create(model="any", input=TEXTS, encoding_format="float")
        assert_embeds([x.embedding for x in reply.data], TEXTS)
        assert (server.ask("/health")[0], server.ask("/v1/completions", {})[0]) == (200, 400)
    assert process.returncode == 143
