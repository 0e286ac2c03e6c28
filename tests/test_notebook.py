"""The guides' game and task, defined in the cells of a real Jupyter kernel, whose event loop is running."""

import pytest
from jupyter_client.manager import start_new_kernel

from tests.helpers import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def cell(tmp_path):
    """Runs code in the kernel, and returns what it printed."""
    manager, client = start_new_kernel(cwd=str(tmp_path), startup_timeout=120)

    def run(code):
        printed = []

        def note(message):
            if message["content"].get("name") == "stdout":
                printed.append(message["content"]["text"])

        reply = client.execute_interactive(code, output_hook=note, timeout=600)["content"]
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        return "".join(printed).strip()

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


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
