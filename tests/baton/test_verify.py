import json
import re

import pytest

from baton.cli import main
from baton.verify.checks import is_near_tie
from baton.verify.completion import Difference, ReportedToken
from benchmarks.testbed.fleet import Fleet
from tests.baton.json_server import json_server
from tests.baton.parrot import BOUNDARY, Parrot

CHECKS = ("rope-crossing", "fp8-long-context", "warm-cache-loop", "batch-drift", "lost-prompt", "image-mixup")


def verify(url, capsys):
    """The exit status, and each row that did not pass as its result and the rest of its line."""
    status = 0
    try:
        main(["verify", f"{url}/v1", "--boundary", str(BOUNDARY)])
    except SystemExit as stop:
        status = stop.code
    rows = re.findall(
        r"^([a-z0-9-]+) +(passed|FAILED|skipped|ERROR) +(.*)", capsys.readouterr().out, re.MULTILINE
    )
    assert tuple(row[0] for row in rows) == CHECKS
    return status, {name: (result, rest) for name, result, rest in rows if result != "passed"}


def test_baton_passes_every_check(server, capsys, monkeypatch):
    monkeypatch.setattr(
        "secrets.randbelow", lambda _: 31415926
    )  # the same prompts, and so answers, each time
    status, rows = verify(server.url, capsys)
    assert (status, list(rows), rows["image-mixup"][0]) == (
        0,
        ["image-mixup"],
        "skipped",
    )  # it reads only text


@pytest.mark.parametrize("traits", [(), ("rounds in decode",), ("logprobs as in chat",), ("no tokenizer",)])
def test_a_sound_server_passes(traits, capsys):
    with json_server(Parrot(*traits)) as url:
        assert verify(url, capsys) == (0, {})


@pytest.mark.parametrize(
    ("fault", "check", "evidence"),
    [
        ("stale rope", "rope-crossing", "' !', not"),
        ("unsure after crossing", "rope-crossing", "log-probability -2.1, not -0.1"),
        ("bad when long", "fp8-long-context", "#0: ' !', not ' the'"),
        ("loops when warm", "warm-cache-loop", "#0: ' !', not"),
        ("rounds when warm", "warm-cache-loop", "only log-probabilities change"),
        ("drifts in a batch", "batch-drift", "#3: ' !', not"),
        ("answers nothing", "lost-prompt", "an empty prompt was answered"),
        ("doubles BOS", "lost-prompt", "token 1 twice"),
        ("truncates", "lost-prompt", "cut to 999"),
        ("forgets palettes", "image-mixup", "128 tokens came from the cache"),
    ],
)
def test_each_fault_fails_its_own_check_and_no_other(fault, check, evidence, capsys):
    with json_server(Parrot(fault)) as url:
        status, rows = verify(url, capsys)
    assert (status, list(rows), rows[check][0]) == (1, [check], "FAILED")
    assert evidence in rows[check][1]


@pytest.mark.parametrize(
    ("parrot", "skipped", "reason"),
    [
        (Parrot(context=BOUNDARY), CHECKS[:3], "needs a context of|400: bad request"),
        (Parrot("strict"), CHECKS[:1], "no log-probabilities"),
        (Parrot("no usage", context=10**4), CHECKS[:2], "does not count prompt tokens"),
        (Parrot("babbles"), CHECKS[:2], "the model"),
        (Parrot("no cache"), CHECKS[2:3], "found nothing in a prefix cache"),
    ],
)
def test_a_check_that_cannot_run_is_skipped_with_the_reason(parrot, skipped, reason, capsys):
    with json_server(parrot) as url:
        status, rows = verify(url, capsys)
    assert (status, tuple(rows)) == (0, skipped)
    assert all(result == "skipped" and re.search(reason, rest) for result, rest in rows.values())


def test_a_server_on_which_no_check_can_run_does_not_pass(capsys):
    with json_server(Parrot("chat only")) as url:
        status, rows = verify(url, capsys)
    assert (status, tuple(rows)) == (1, CHECKS)
    assert all(result == "skipped" and "404: no such route" in rest for result, rest in rows.values())


def test_a_crash_is_never_taken_for_a_skip(capsys):
    with json_server(Parrot("crashes")) as url:
        status, rows = verify(url, capsys)
    assert (status, [result for result, _ in rows.values()]) == (1, ["ERROR"] * len(CHECKS))


def test_a_choice_that_rounding_could_tip_is_no_evidence():
    ours = ReportedToken("a", -0.7, {"a": -0.7, "b": -0.8})
    assert is_near_tie(Difference(0, ours, ReportedToken("b", -0.7, {"a": -0.75, "b": -0.7})))
    assert not is_near_tie(Difference(0, ours, ReportedToken("b", -0.1, {"a": -4.0, "b": -0.1})))


def run(capsys, *words):
    """The exit status, and all that was printed."""
    status = 0
    try:
        main(["verify", *map(str, words)])
    except SystemExit as stop:
        status = stop.code
    return status, "".join(capsys.readouterr())


@pytest.fixture(scope="module")
def saved(tiny_server, tmp_path_factory):
    path = tmp_path_factory.mktemp("verify") / "answers.json"
    main(["verify", tiny_server.url, "--save", str(path)])
    return path


def test_a_server_on_another_instruction_set_gives_the_saved_answers(saved, tiny_llama, capsys, tmp_path):
    edited = tmp_path / "from windows.json"
    edited.write_text(saved.read_text(), encoding="utf-8-sig", newline="\r\n")
    with Fleet(tiny_llama, prefill=[], decode=[["--cpu-isa", "portable"]]) as other:
        status, printed = run(capsys, other.url, "--against", edited)
    assert (status, printed.count("48 tokens are as saved")) == (0, 8)


@pytest.mark.parametrize(
    ("change", "evidence"),
    [
        ({"text": "zebra"}, r"#7: .*, not 'zebra' +the text differs, under one fingerprint"),
        ({"logprob": -0.25}, r"#7 .*: log-probability -[\d.]+, not -0.25"),
        ({"alternatives": {}}, "the alternatives to token #7 differ"),
    ],
)
def test_the_first_token_that_differs_from_the_file_is_named(
    saved, tiny_server, capsys, tmp_path, change, evidence
):
    values = json.loads(saved.read_text())
    for at in (7, 20):
        values["answers"]["code-sampled"]["tokens"][at] |= change
    (tmp_path / "changed").write_text(json.dumps(values))
    status, printed = run(capsys, tiny_server.url, "--against", tmp_path / "changed")
    assert (status, "7 passed, 1 FAILED" in printed) == (1, True)
    assert re.search(f"code-sampled +FAILED .*{evidence}", printed)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "There is no file"),
        ('{"version": 1, "mod', "not valid JSON"),
        ("{}", "not a file that"),
        ('{"version": 2}', "from a later Baton"),
        ('{"version": 1, "model": "m", "answers": {}}', "holds no answers"),
    ],
)
def test_a_file_that_cannot_be_checked_against_is_named(tiny_server, capsys, tmp_path, text, message):
    if text:
        (tmp_path / "bad").write_text(text)
    status, printed = run(capsys, tiny_server.url, "--against", tmp_path / "bad")
    assert (status, message in printed, str(tmp_path / "bad") in printed) == (1, True, True)


@pytest.mark.parametrize(
    ("traits", "evidence"),
    [(["no usage"], "the very same log-probabilities"), (["no usage", "strict"], "the red one before it")],
)
def test_a_mixup_of_images_shows_on_a_server_that_reports_little(traits, evidence, capsys):
    with json_server(Parrot("forgets palettes", *traits)) as url:
        result, rest = verify(url, capsys)[1]["image-mixup"]
    assert (result, evidence in rest) == ("FAILED", True)
