"""`ggpy batch` on Ray."""

import os
import pickle
import threading
import types

import pytest

import ggpy as gg
from ggpy_tools.batch import workers
from ggpy_tools.batch.job import Setup
from tests.tools.batch import expected


def test_a_job_survives_a_killed_worker_with_every_row_once(
    batch, folder, ray_cluster, monkeypatch
):
    class Mortal(workers.Worker):
        """The one that has the first row is killed with a row of its block still to do."""

        def _reports(self, requests):
            if requests[0].line == 1 and not (folder / "killed").exists():
                yield from super()._reports(requests[:-1])
                (folder / "killed").touch()
                os.kill(os.getpid(), 9)
            yield from super()._reports(requests)

    monkeypatch.setattr(workers, "Worker", Mortal)
    rows = expected.numbered(12)
    flags = f"-n 4 --temp 0 -np 2 -o out.jsonl --ray {ray_cluster}"
    status, (*good, bad), notices = batch(flags, [*rows, {"prompt": [999]}])
    assert (status, good) == (3, expected.generated(rows, 4))
    assert "in.jsonl, line 13: tokens: 999 is outside" in notices and bad["line"] == 13
    assert "workers: 2, each with 2 CPUs" in notices and "a worker was lost" in notices
    assert (folder / "killed").exists()


@pytest.fixture
def deadly(monkeypatch):
    """In place of Ray, whose worker dies at a block that holds the second row."""
    node = {"Alive": True, "Resources": {"CPU": 1}}
    errors = types.SimpleNamespace(RayError=ConnectionError)
    ray = types.SimpleNamespace(nodes=lambda: [node], exceptions=errors)

    def run_pass(blocks, *_):
        print("(raylet) a notice, on stdout")
        for lines in ([request.line for request in pickle.loads(block)] for block in blocks):
            yield [] if 2 in lines else [(line, {"tokens": 0}) for line in lines]

    monkeypatch.setattr(workers.cluster, "connect", lambda address: ray)
    monkeypatch.setattr(workers, "_run_pass", run_pass)


def test_a_row_that_kills_every_worker_is_named_and_the_others_are_kept(batch, deadly):
    status = batch("-n 1 -o out.jsonl --workers 1", expected.numbered(4)).status
    assert "the workers failed 3 times on 1 row, from line 2 on" in status
    assert "going on after 3 of 4 rows" in batch("-n 1 -o out.jsonl").notices


def test_what_ray_prints_stays_out_of_the_results(batch, deadly):
    assert batch("--workers 1", [{"prompt": [1]}])[:2] == (0, [{"line": 1, "tokens": 0}])


def test_rows_of_workers_that_stop_answering_are_handed_out_again(batch, deadly, monkeypatch):
    def silent_at_first(*arguments):
        passes.append(arguments)
        if len(passes) > 1:  # before that, the cluster is busy
            yield []
        if len(passes) < 3:
            raise TimeoutError
        yield from run_pass(*arguments)

    passes, run_pass = [], workers._run_pass
    monkeypatch.setattr(workers, "_run_pass", silent_at_first)
    status, results, notices = batch("--workers 1", [{"prompt": [1]}])
    assert (status, results) == (0, [{"line": 1, "tokens": 0}])
    assert "waiting for the cluster" in notices and "a worker was lost" in notices

    passes.clear()
    monkeypatch.setattr(workers, "_PATIENT_SECONDS", -1)
    assert "no worker has started" in batch("--workers 1").status


def test_a_worker_reports_while_a_slow_row_runs(monkeypatch):
    def slow(requests):
        go_on.wait()
        yield 1, {}

    go_on, worker = threading.Event(), workers.Worker(None, Setup("", None, False, 1, 1), {}, 1)
    worker._replica = types.SimpleNamespace(run=slow)
    monkeypatch.setattr(workers, "_REPORT_SECONDS", 0.01)
    reports = worker._reports([])
    assert next(reports) == []
    go_on.set()
    assert [each for report in reports for each in report] == [(1, {})]


CPUS, CARDS = [{"CPU": 8}, {"CPU": 6}, {}], [{"CPU": 8, "GPU": 2}, {"CPU": 4}]


@pytest.mark.parametrize(
    ("nodes", "wanted", "backend", "threads", "shares"),
    [
        (CPUS, None, None, None, (2, 6, 0)),
        (CPUS, 4, "cpu", None, (4, 3, 0)),
        (CPUS, None, "cpu", 2, (7, 2, 0)),
        (CARDS, None, None, None, (2, 4, 1)),
        (CARDS, None, "cpu", None, (2, 4, 0)),
        (CARDS, None, "vulkan", None, (2, 4, 1)),
        (CARDS, None, "cpu,cuda:0", None, (2, 4, 1)),
        (CPUS, None, "vulkan", None, (2, 6, 0)),
    ],
)
def test_a_cluster_is_shared_out_evenly(nodes, wanted, backend, threads, shares):
    assert workers.share_out(nodes, wanted, Setup("", backend, False, threads, 1)) == shares


@pytest.mark.parametrize(("wanted", "gpus"), [(15, None), (None, 1)])
def test_workers_that_could_never_start_are_refused_and_not_waited_for(wanted, gpus):
    with pytest.raises(gg.Error, match="the cluster has room for"):
        workers.share_out(CPUS, wanted, Setup("", None, False, None, 1), gpus)
