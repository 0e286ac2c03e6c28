"""Results, and the guides' game and task, in the cells of a real Jupyter kernel, whose event loop is running."""

import pytest
from jupyter_client.manager import start_new_kernel

from tests.helpers import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def outputs(tmp_path):
    """Runs code in the kernel, and returns the content of each message that it sent."""
    manager, client = start_new_kernel(cwd=str(tmp_path), startup_timeout=120)

    def run(code):
        sent = []
        reply = client.execute_interactive(code, output_hook=sent.append, timeout=600)["content"]
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        return [message["content"] for message in sent]

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.fixture
def cell(outputs):
    """Runs code in the kernel, and returns what it printed."""
    return lambda code: "".join(sent["text"] for sent in outputs(code) if sent.get("name") == "stdout").strip()


def test_a_result_shows_as_a_table_and_its_figure_shows_once(outputs):
    def shown(code, kind="image/png"):
        return [sent["data"][kind] for sent in outputs(code) if kind in sent.get("data", ())]

    [view] = shown("import sparring; exploited = sparring.exploit('kuhn', 'random'); exploited", "text/html")
    assert "<td>player_0</td><td>0.125</td><td>0.375</td>" in view
    assert len(shown("exploited.plot()")) == 1  # before pyplot has set up the notebook
    assert len(shown("import matplotlib.pyplot as plt; figure, ax = plt.subplots(); exploited.plot(ax=ax)")) == 1
    assert len(shown("exploited.plot()")) == 1
    assert len(shown("figure = exploited.plot(); figure.savefig('figure.pdf'); figure")) == 1
    assert shown("'a later cell'") == []


def test_a_game_and_a_task_from_cells_are_checked_played_and_trained(cell, tiny):
    cell("import asyncio, sparring; assert asyncio.get_running_loop()")
    cell((ROOT / "examples/nim.py").read_text())
    assert cell("print(sparring.check(Nim).problems)") == "[]"
    cell("sparring.train('kuhn-table', out='nim', settings={'game': Nim, 'updates': 19})")
    cell("run = sparring.train(resume='nim', settings={'updates': 20})")
    assert float(cell("print(sparring.play(Nim, run.policy, 'random', episodes=200).returns['first'])")) > 0.5

    cell((ROOT / "examples/tasks/shop.py").read_text().replace("def price", "async def price"))
    cell("task = sparring.Task([{'prompt': item, 'total': PRICES[item]} for item in PRICES], reward, [price])")
    assert cell("print(sparring.check(task).problems)") == "[]"
    cell("def clerk(view): return view.observation if view.messages[1:] else f'price({view.observation!r})'")
    assert cell("print(sparring.play(task, clerk, episodes=4).returns)") == "{'player_0': 1.0}"
    settings = {"policy.model": tiny(), "policy.layers": 1, "updates": 2, "episodes": 8, "evaluate.episodes": 2}
    cell(f"settings = {settings} | {{'game': task, 'warm_start': {{'teacher': clerk, 'updates': 1}}}}")
    assert cell("print(len(sparring.train('tool-lm', out='shop', settings=settings).history))") == "3"
