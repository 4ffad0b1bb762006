"""Clients that leave or lag, requests and devices that fail, and the command's end."""

import contextlib
import functools
import gc
import json
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import ggpy as gg
from ggpy import llm
from ggpy.llm.engine.runner import Runner
from ggpy_tools.server import answers, engine
from tests.llm.engine.test_interleaving import in_use
from tests.tools.server.serving import ENDLESS, HI, command, serving, wait_until

PATH, SHORT = "/v1/completions", {"prompt": "cd", "max_tokens": 2, "temperature": 0}
PROCESSING, DEFERRED = "llamacpp:requests_processing", "llamacpp:requests_deferred"


@pytest.fixture(scope="module")
def uncached(folder, need):
    return llm.load(
        folder, need("cpu"), precision="exact", threads=1, prefix_cache=False, context=1 << 20
    )


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_makes_room(uncached, is_streamed):
    with serving(uncached, parallel=1, queue=1) as server:
        first, second = (server.send(PATH, ENDLESS | {"stream": is_streamed}) for _ in range(2))
        wait_until(lambda: (server.metric(PROCESSING), server.metric(DEFERRED)) == (1, 1))
        status, body = server.ask(PATH, SHORT)
        assert (status, body["error"]["type"]) == (429, "rate_limit_error")
        assert server.ask("/health")[0] == 200
        second.close()
        first.close()
        wait_until(lambda: server.metric(PROCESSING) + server.metric(DEFERRED) == 0)
        assert server.ask(PATH, SHORT)[0] == 200
    assert in_use(uncached) == (0, 0)


def test_a_client_that_reads_nothing_holds_up_no_other(uncached, monkeypatch):
    monkeypatch.setattr(engine, "MOST_UNSENT", 4)
    monkeypatch.setattr(answers, "_to_json", lambda x: json.dumps(x) + " " * 2**20)  # fills sockets
    with (
        serving(uncached, parallel=1) as server,
        contextlib.closing(server.send(PATH, ENDLESS | {"stream": True, "max_tokens": 60})) as slow,
    ):
        wait_until(lambda: any(x.is_paused for x in list(server.engine._running)))
        assert server.ask(PATH, SHORT)[0] == 200
        assert server.metric(PROCESSING) == 1
        assert slow.getresponse().read().endswith(b"data: [DONE]\n\n")


def test_a_stream_that_waits_is_kept_alive(uncached, monkeypatch):
    monkeypatch.setattr(answers, "PING_SECONDS", 0.01)
    with serving(uncached, parallel=1) as server:
        first = server.send(PATH, ENDLESS)
        wait_until(lambda: server.metric(PROCESSING) == 1)
        with contextlib.closing(server.send(PATH, SHORT | {"stream": True})) as waiting:
            assert waiting.getresponse().readline() == b": ping\n"
        with server.anthropic.messages.stream(model="any", messages=HI, max_tokens=2) as stream:
            time.sleep(0.05)
            first.close()
            assert stream.get_final_message().usage.output_tokens == 2


def test_writes_past_the_limit_have_several_tokens(uncached, monkeypatch):
    run = Runner.run  # slowed, so that the event loop could keep up with it
    monkeypatch.setattr(Runner, "run", lambda *x: time.sleep(0.005) or run(*x))
    monkeypatch.setattr(engine, "MOST_WRITES", 2)
    body = {"prompt": [1], "max_tokens": 40, "logit_bias": {"120": 100}, "stream": True}
    with serving(uncached) as server:
        chunks = server.ask(PATH, body)[1].split("\n\n")[:-2]
    texts = [json.loads(x[6:])["choices"][0]["text"] for x in chunks]
    assert ("".join(texts), len(texts) < 20) == ("x" * 40, True)


def test_a_request_that_fails_as_it_runs_fails_alone(server):
    stuck = {"prompt": "a", "regex": "cd", "logit_bias": {"100": -100}}
    with contextlib.closing(server.send(PATH, ENDLESS | {"max_tokens": 100})) as other:
        assert server.ask(PATH, stuck)[0] == 400
        assert "no token to choose" in server.ask(PATH, stuck | {"stream": True})[1]
        assert json.load(other.getresponse())["usage"]["completion_tokens"] == 100
    assert server.ask("/health")[0] == 200


def test_a_lost_device_fails_health(server, monkeypatch):
    def lost(*arguments):
        raise gg.BackendError("the device was lost")

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run", lost)
        assert (server.ask(PATH, SHORT)[0], server.ask("/health")[0]) == (503, 503)
    assert server.ask("/health")[0] == 200
    monkeypatch.setattr(Runner, "run", lost)
    monkeypatch.setattr("ggpy_tools.server.base_engine._TRUSTED_SECONDS", 0)
    assert server.ask("/health")[0] == 503  # though no request has failed


def test_sigterm_lets_a_reply_finish_and_no_prompt_is_logged(folder):
    with command("-m", folder, "-b", "numpy", "--api-key", "k,l", "-n", 40) as (server, process):
        key = {"x-api-key": "l"}
        assert server.ask(PATH, {"prompt": "secret", "n": 0}, key)[0] == 400
        body = ENDLESS | {
            "prompt": "secret",
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        with contextlib.closing(server.send(PATH, body, key)) as connection:
            response = connection.getresponse()
            process.send_signal(signal.SIGTERM)
            assert '"completion_tokens":40' in response.read().decode()
        assert (process.wait(), process.stderr.read()) == (143, "")


def test_a_reply_that_outlasts_the_grace_gets_a_503(uncached, caplog):
    with serving(uncached) as server:
        connection = server.send(PATH, ENDLESS)
        wait_until(lambda: server.metric(PROCESSING) == 1)
    with contextlib.closing(connection):
        response = connection.getresponse()
        assert (response.status, json.load(response)["error"]["type"]) == (503, "server_error")
    assert not any(x.exc_info for x in caplog.records)


@pytest.mark.parametrize(
    ("count", "clients"), [(150, 16), pytest.param(5000, 64, marks=pytest.mark.slow)]
)
def test_a_soak_changes_no_answer_and_leaks_nothing(folder, need, count, clients):
    load = functools.partial(llm.load, folder, need("cpu"), threads=1, precision="exact")
    dice, stem = random.Random(0), "cdefghij" * 5
    asked = [
        {
            "prompt": stem[: dice.randrange(1, 40)] + x,
            "max_tokens": dice.randint(1, 8),
            "temperature": 0,
        }
        for x in "klmnopqrst"
    ]
    with serving(load(prefix_cache=False)) as quiet:
        expected = [quiet.ask(PATH, x)[1]["choices"][0]["text"] for x in asked]
    bad = [b"{", {"prompt": [999]}, {"prompt": "a", "regex": "("}, {"messages": HI}]
    model, statuses, lock = (
        load(prefix_cache=1 << 20),
        dict.fromkeys([200, 400, 429], 0),
        threading.Lock(),
    )

    def client(seed):
        dice = random.Random(seed)
        kind, at = (
            dice.choice(["whole", "whole", "streamed", "streamed", "bad", "leaves"]),
            dice.randrange(10),
        )
        if kind == "leaves":
            with contextlib.closing(server.send(PATH, ENDLESS | {"stream": at > 2})) as connection:
                return at > 5 and connection.getresponse().readline()
        while True:
            body = dice.choice(bad) if kind == "bad" else asked[at] | {"stream": kind == "streamed"}
            status, reply = server.ask(PATH, body)
            with lock:
                statuses[status] += 1
            if status != 429:
                break
            threading.Event().wait(dice.random() / 2)
        assert status == (400 if kind == "bad" else 200)
        if kind != "bad":
            chunks = (
                [reply]
                if kind == "whole"
                else [json.loads(x[6:]) for x in reply.split("\n\n")[:-2]]
            )
            assert "".join(x["choices"][0]["text"] for x in chunks) == expected[at]

    with (
        serving(model, parallel=clients // 4, queue=clients // 2) as server,
        ThreadPoolExecutor(clients) as pool,
    ):
        objects = []
        for part in range(5):
            with contextlib.ExitStack() as crowd:  # each part starts with a full queue
                for _ in range(room := clients // 4 + clients // 2):
                    crowd.enter_context(contextlib.closing(server.send(PATH, ENDLESS)))
                wait_until(lambda: server.metric(PROCESSING) + server.metric(DEFERRED) == room)
                refused, results = statuses[429], pool.map(client, range(part, count, 5))
                wait_until(lambda: statuses[429] > refused)  # noqa: B023
            list(results)
            wait_until(lambda: server.metric(PROCESSING) + server.metric(DEFERRED) == 0)
            gc.collect()
            objects.append((sys.getallocatedblocks(), model._runner.cache.caches.rows))
    print(statuses, objects)
    assert all(statuses.values())
    (blocks, pages), (last_blocks, last_pages) = objects[1], objects[-1]
    if count > 1000:  # a short one is still building plans and filling the prefix cache
        assert last_blocks - blocks < count  # a request holds hundreds
        assert last_pages <= 2 * pages
    model._runner.cache.prefixes.clear()
    assert in_use(model) == (0, 0)
