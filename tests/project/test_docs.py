import ast
import re
import shlex
from pathlib import Path

import pytest

from jaxdrift._cli.app import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    blocks = re.findall(r"(?ms)^```(python|toml|sh)\n(.*?)^```", page.read_text(encoding="utf-8"))
    return [(language, code) for language, code in blocks if language != "sh" or re.search("(?m)^jaxdrift ", code)]


def run_python(code, names):
    """A comment that is just a number must be the value of its line, to the digits shown."""
    for statement in ast.parse(code).body:
        line = code.splitlines()[statement.end_lineno - 1]
        if shown := re.search(r"# (-?\d+\.(\d+))$", line):
            value = float(eval(ast.unparse(statement), names))
            assert value == pytest.approx(float(shown[1]), abs=0.51 * 10.0 ** -len(shown[2])), line
        else:
            exec(ast.unparse(statement), names)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=() if page.stem == "README" else pytest.mark.exhaustive)
        for page in filter(examples, PAGES)
    ],
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for language, code in examples(page):
        if language == "python":
            run_python(code, names)
        elif language == "toml":
            Path(code.split()[1]).write_text(code, encoding="utf-8")
        else:
            for arguments in re.findall("(?m)^jaxdrift (.*)", code):
                with pytest.raises(SystemExit, match="^0$"):
                    main(shlex.split(arguments))
