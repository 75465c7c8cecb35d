"""The examples of docs/python.md and docs/recipes.md, run as typed, with the test model for the default."""

import re
from pathlib import Path

import pytest

from baton.serve.command import DEFAULT_MODEL

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLES = {
    section.partition("\n")[0]: code
    for page in ("python.md", "recipes.md")
    for section in re.split(r"^#+ ", (DOCS / page).read_text(), flags=re.M)
    for code in re.findall(r"```python\n(.*?)```", section, re.S)
    if "(RAG)" not in section  # it needs three models, so `make test-clients` runs it
}
PRINTS = {
    "Python API": r"The capital of France is +Paris.*1, 2, 3, +4, 5",
    "Generate offline": r"Paris.*Tokyo",
    "Get JSON that fits a schema": r"\{'name': 'Ada', 'age': 36\}",
    "Score texts": r"Likeliest: The capital of France is Paris\.",
    "Repeat an answer": r"Same bits: True",
    "Call tools through the OpenAI client": r"Tool: It is snowing in Oslo\..*Answer: \S",
}


@pytest.mark.parametrize("heading", EXAMPLES)
def test_the_example_prints_what_it_promises(heading, smollm, request, capsys):
    code = EXAMPLES[heading].replace(DEFAULT_MODEL, "HuggingFaceTB/SmolLM2-135M-Instruct")
    if "http://127.0.0.1:8000" in code:
        code = code.replace("http://127.0.0.1:8000", request.getfixturevalue("server").url)
    names = {}
    exec(compile(code, heading, "exec"), names)
    names.clear()
    assert re.search(PRINTS[heading], capsys.readouterr().out, re.S)
