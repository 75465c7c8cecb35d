"""`LLM` in a long-lived process: Ctrl-C, faults, large calls, and the memory that it gives back."""

import asyncio
import signal
import subprocess
import sys
import weakref

import psutil
import pytest

from baton import LLM, SamplingParams
from baton_engine.engine import Engine
from baton_engine.loading import loader

INTERRUPTED = """
import signal, sys
from baton import LLM, SamplingParams
from baton_engine.engine import Engine

signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's background job starts with it ignored

step, engines, announce = Engine.step, set(), []

def watched(engine, hooks):
    engines.add(engine)
    if announce and engine.stats().num_running >= announce[0]:
        print("running", announce.pop(), flush=True)
    return step(engine, hooks)

Engine.step = watched
llm, params = LLM(sys.argv[1]), SamplingParams(seed=1, logprobs=2)
expected = llm.generate("Hello", params)[0].outputs
for num_running in (1, 20, 100):
    try:
        announce.append(num_running)
        llm.generate(["Hello"] * 5000, SamplingParams(max_tokens=None, ignore_eos=True))
    except KeyboardInterrupt:
        is_same = llm.generate("Hello", params)[0].outputs == expected
        print(is_same, *[engine.stats()[1:] for engine in engines], flush=True)
"""


@pytest.fixture
def engines(monkeypatch):
    """Weak references to the engines that are loaded during the test."""
    found, load = [], loader.load

    def watched(*arguments, **keywords):
        found.append(weakref.ref(engine := load(*arguments, **keywords)))
        return engine

    monkeypatch.setattr(loader, "load", watched)
    return found


def test_ctrl_c_ends_a_call_and_leaves_the_same_bits_and_no_blocks(tiny_llama):
    command = [sys.executable, "-P", "-c", INTERRUPTED, tiny_llama]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as script:
        try:
            for _ in range(3):
                assert script.stdout.readline().startswith("running")
                script.send_signal(signal.SIGINT)
                assert script.stdout.readline() == "True (0, 0, 0)\n"
            assert script.wait(60) == 0
        finally:
            script.kill()


def test_importing_baton_loads_nothing_else():
    code = "import sys, baton; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert [name for name in loaded.split() if name.startswith(("baton", "numpy", "tqdm"))] == ["baton"]


def test_it_runs_inside_an_event_loop_with_no_socket_and_is_freed_when_dropped(tiny_llama, engines):
    async def cell():
        sockets = psutil.Process().net_connections("all")
        llm = LLM(tiny_llama)
        assert llm.generate("Hello")[0].outputs[0].finished()
        assert len(psutil.Process().net_connections("all")) <= len(sockets)
        with pytest.raises(ValueError) as kept:  # as a notebook keeps its last traceback
            llm.generate("")
        assert engines[-1]() is not None
        del llm
        assert engines[-1]() is None and kept.tb

    for _ in range(2):
        asyncio.run(cell())


def test_a_large_call_reaches_the_engine_a_little_at_a_time(tiny_llama, monkeypatch):
    step, held = Engine.step, []

    def watched(engine, hooks):
        held.append(engine.stats().num_running + engine.stats().num_waiting)
        return step(engine, hooks)

    monkeypatch.setattr(Engine, "step", watched)
    prompts = [[number] for number in range(1500)]
    results = LLM(tiny_llama, max_num_seqs=16).generate(prompts, SamplingParams(max_tokens=1))
    assert [result.prompt_token_ids for result in results] == prompts
    assert max(held) == 32


def test_a_prompt_on_which_the_model_fails_raises_and_leaves_the_llm_usable(tiny_llama, engines, monkeypatch):
    llm = LLM(tiny_llama)
    runner, greedy = engines[0]().runner, SamplingParams(temperature=0)
    expected, launch = llm.generate([5], greedy)[0].outputs, runner.launch

    def faulty(inputs, earlier):
        if 666 in inputs.tokens:
            raise ArithmeticError
        return launch(inputs, earlier)

    monkeypatch.setattr(runner, "launch", faulty)
    with pytest.raises(RuntimeError, match=r"\[666\] failed.*ArithmeticError"):
        llm.generate([[5], [666]], greedy)
    assert llm.generate([5], greedy)[0].outputs == expected
    assert engines[0]().stats().num_blocks_in_use == 0


def test_a_call_raises_rather_than_hangs_once_the_engine_has_stopped(tiny_llama, monkeypatch):
    llm = LLM(tiny_llama)
    monkeypatch.setattr(Engine, "add_choice", lambda *_: 1 / 0)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="engine has stopped") as raised:
            llm.generate("Hello")
        assert isinstance(raised.value.__cause__, ZeroDivisionError)
