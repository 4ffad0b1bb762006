"""Servers on loopback ports of their own: in a thread, or as the command."""

import contextlib
import functools
import http.client
import json
import subprocess
import sys
import threading
import time

import anthropic
import openai

from ggpy_tools.server import listening
from ggpy_tools.server.app import application, engine_for
from ggpy_tools.server.settings import Access, Settings

HI = [{"role": "user", "content": "Hi"}]
ENDLESS = {"prompt": [1], "max_tokens": -1, "logit_bias": {"263": -100}}


class Server:
    def __init__(self, url, engine=None):
        self.url, self.engine = url, engine

    @functools.cached_property
    def openai(self):
        options = {"max_retries": 0, "_strict_response_validation": True}
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", **options)

    @functools.cached_property
    def anthropic(self):
        options = {"max_retries": 0, "_strict_response_validation": True}
        return anthropic.Anthropic(base_url=self.url, api_key="none", **options)

    def send(self, path, body=None, headers=None, method=None):
        """The connection, with its response unread."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=300)
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def ask(self, *request, **more):
        """The status, and the body: parsed if it is JSON."""
        with contextlib.closing(self.send(*request, **more)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        is_json = response.getheader("content-type") == "application/json"
        return response.status, json.loads(text) if is_json else text

    def metric(self, name):
        lines = self.ask("/metrics")[1].splitlines()
        return sum(float(x.split()[-1]) for x in lines if x.startswith(name))


@contextlib.contextmanager
def listening_to(app, access=Access(), engine=None):  # noqa: B008
    with listening.bind(access, 0) as listener:
        server = listening.http_server(app, access, grace=1)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield Server(listening.url_of(listener), engine)
        finally:
            if engine:
                engine.close()
            server.should_exit = True
            thread.join()


def serving(model, access=Access(), **settings):  # noqa: B008
    engine = engine_for(model, Settings("tiny", **settings))
    return listening_to(application(engine), access, engine)


@contextlib.contextmanager
def command(*flags, python=("-c", "from ggpy_tools.cli import main; main()"), **more):
    words = [sys.executable, *python, "serve", "--port", "0", *map(str, flags)]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, **more) as process:
        try:
            said = []
            while not said or not said[-1].startswith("serving"):
                said.append(process.stderr.readline())
                assert said[-1], said
            yield Server(said[-1].split()[-1]), process
        finally:
            process.terminate()


def wait_until(is_so):
    deadline = time.monotonic() + 120
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.01)
