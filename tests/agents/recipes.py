"""The agents' settings, exactly as docs/recipes.md gives them."""

import json
import re
import shlex

from tests.paths import ROOT


def _example(heading, language):
    section = (ROOT / "docs" / "recipes.md").read_text().partition(f"# {heading}\n")[2]
    return re.search(rf"```{language}\n(.*?)```", section, re.S)[1]


SERVE = shlex.split(_example("Run a coding agent", "sh"))
CODEX = _example("Codex", "toml")
CLAUDE_CODE = dict(re.findall(r"^export (\w+)=(\S+)", _example("Claude Code", "sh"), re.M))
OPENCODE = json.loads(_example("OpenCode", "json"))
