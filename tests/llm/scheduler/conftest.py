import pytest

from ggpy.llm.engine.runner import Runner


@pytest.fixture
def fed(monkeypatch):
    """The counts of tokens in each step."""
    steps, run = [], Runner.run

    def counted(self, scheduled, *arguments):
        steps.append(scheduled[1].counts)
        return run(self, scheduled, *arguments)

    monkeypatch.setattr(Runner, "run", counted)
    return steps
