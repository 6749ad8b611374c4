"""chat, on a terminal and from a script."""

import fcntl
import re
import shutil

import pytest
from support import models
from support.peak import least_budget, run_within
from support.reciter import reciter
from support.terminal import terminal

SPEED = r"memory [\d.]+ \w+"


@pytest.fixture(scope="module")
def thinker(sluice, tmp_path_factory):
    return reciter(sluice, tmp_path_factory.mktemp("thinker"), ["<think>", "Let me see.", "</think>", "Forty-two."])


def enter(screen, keys, until=SPEED):
    screen.expect_editor("> ")
    screen.type(keys + "\r")
    return screen.expect(until)


def prompt_tokens(text):
    return [int(count) for count in re.findall(r"prompt (\d+) tokens", text)]


def script(sluice, model, *lines, flags=(), **options):
    return sluice("chat", model, "--temp", 0, "-n", 8, *flags, input="\n".join(lines) + "\n", **options)


def test_reasoning_is_dim_and_ctrl_d_leaves(sluice, thinker):
    with terminal(sluice, "chat", thinker) as screen:
        assert "\x1b[2mLet me see.\n\n\x1b[0mForty-two.\n" in enter(screen, "hi")
        assert "reused" in enter(screen, "again")
        assert "/save" in enter(screen, "/help", "pasted")
        enter(screen, "/sove x", "There is no command /sove")
        screen.expect_editor("> ")
        screen.type("\x04")
        assert screen.status() == 0


def test_editing_history_and_pasting(sluice, thinker):
    def tokens(keys):
        count = prompt_tokens(enter(screen, keys))
        enter(screen, "/undo", "\n")
        return count

    with terminal(sluice, "chat", thinker, "--no-history") as screen:
        (three,) = tokens("~~~")
        assert tokens("~~~~~\x7f\x7f") == [three]
        assert tokens("\x1b[A\x1b[A~") == [three + 1]
        assert tokens("\x1b[200~~\r~\r~\x1b[201~") == [three + 2]


def test_ctrl_c_stops_the_reply_and_keeps_the_conversation(sluice, tmp_path):
    with terminal(sluice, "chat", reciter(sluice, tmp_path, ["tick ", "tock "], endless=True)) as screen:
        enter(screen, "hi", "tick tock tick")
        screen.type("\x03")
        screen.expect(SPEED)
        enter(screen, f"/save {tmp_path}/talk", "Saved 2 messages")


def test_a_full_context_is_explained_and_survived(sluice, thinker):
    with terminal(sluice, "chat", thinker, "--ctx", 40) as screen:
        assert "40 fit" in enter(screen, "~" * 50, "larger --ctx")
        assert "Forty-two." in enter(screen, "hi")


def test_a_loaded_conversation_carries_on_without_reading_it_again(sluice, tmp_path):
    model, saved = models.container(sluice), tmp_path / "my talk"
    whole = script(sluice, model, "first " * 50, "second")
    start = script(sluice, model, "first " * 50, f"/save {saved}")
    rest = script(sluice, model, f"/load {saved}", "second")
    assert start.stdout + rest.stdout == whole.stdout
    assert int(re.search(r"(\d+) reused", rest.stderr)[1]) >= prompt_tokens(start.stderr)[0]

    assert saved.name in script(sluice, models.container(sluice, "llama"), f"/load {saved}", status=1).stderr
    damaged = bytearray(saved.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    saved.write_bytes(damaged)
    assert saved.name in script(sluice, model, f"/load {saved}", status=1).stderr


def test_save_spares_the_model(sluice, thinker, tmp_path):
    model = shutil.copy(thinker, tmp_path / "m.slab")
    assert "is an input" in script(sluice, model, f"/save {model}", status=2).stderr
    assert model.read_bytes() == thinker.read_bytes()


def test_clear_keeps_the_system_prompt(sluice, thinker):
    first, second, third = prompt_tokens(
        script(sluice, thinker, "a", "a", "/clear", "a", flags=("--system", "x")).stderr
    )
    assert prompt_tokens(script(sluice, thinker, "a").stderr)[0] < first == third < second


def test_save_takes_over_what_a_killed_one_left_but_not_what_a_live_one_holds(sluice, thinker, tmp_path):
    saved = tmp_path / "talk"
    with open(tmp_path / "talk.partial", "wb", buffering=0) as partial:
        partial.write(b"x" * 5_000_000)
        fcntl.flock(partial, fcntl.LOCK_EX)
        assert "another process" in script(sluice, thinker, "hi", f"/save {saved}", status=1).stderr
        assert (tmp_path / "talk.partial").stat().st_size == 5_000_000
    assert "Loaded 2" in script(sluice, thinker, "hi", f"/save {saved}", f"/load {saved}").stderr
    assert list(tmp_path.iterdir()) == [saved]


def test_file_names_as_people_type_them(sluice, thinker, tmp_path):
    done = script(sluice, thinker, "/save ~/my talk ", "/exit", "hi", env={"HOME": str(tmp_path)})
    assert [path.name for path in tmp_path.iterdir()] == ["my talk"] and done.stdout == ""


def test_the_least_budget_has_room_for_the_longest_line_of_a_long_context(sluice, tmp_path):
    command = ("chat", reciter(sluice, tmp_path, ["Yes."], context=1 << 20), "--ctx", 1 << 20, "--threads", 1)
    budget = least_budget(sluice, *command)
    assert "Yes." in run_within(sluice, budget, *command, input="hi\n").stdout
    # The empty KV cache could stand in for the line, but only until the conversation fills it.
    other = least_budget(sluice, "run", *command[1:], "-p", "hi")
    assert budget - other >= 2 * 16 - 6  # the line twice, less what any command has to spare
