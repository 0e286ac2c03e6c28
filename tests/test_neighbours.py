import pytest

from sparring.core.user_files import code_hash

FILES = {
    "pkg/__init__.py": "",
    "pkg/game.py": "import helper, json\nfrom . import rules\nfrom .deep.cards import DECK\nfrom pkg.scores import *",
    "pkg/rules.py": "from plain.tools import tool",
    "pkg/scores.py": "",
    "pkg/deep/__init__.py": "",
    "pkg/deep/cards.py": "from ..far import DECK",
    "pkg/far.py": "import pkg.game",
    "pkg/unused.py": "",
    "helper.py": "",
    "plain/tools.py": "",
    "plain/unused.py": "",
}


@pytest.mark.parametrize("name", FILES)
def test_a_hash_covers_the_code_that_is_imported_and_no_other(tmp_path, name):
    for file, code in FILES.items():
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text(code)
    before = code_hash(tmp_path / "pkg/game.py")
    (tmp_path / name).write_text(FILES[name] + "\n\n# a comment")
    assert code_hash(tmp_path / "pkg/game.py") == before
    (tmp_path / name).write_text(FILES[name] + "\nedited = True")
    assert (code_hash(tmp_path / "pkg/game.py") == before) == ("unused" in name)
