"""Many clients at once, some of which leave."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import models
from support.peak import least_budget, serving_within
from support.serving import CHAT, TEXT, joined, serving, user

pytestmark = pytest.mark.slow

CLIENTS, REQUESTS, PROMPTS = 16, 2000, 24


def question(number):
    return {"messages": user("~" * (number % 3 * 40) + str(number)), "temperature": 1, "seed": number, "max_tokens": 12}


def test_right_answers_and_flat_memory(sluice):
    model = models.container(sluice)
    with serving(sluice, model) as alone:
        wanted = [alone.json(CHAT, question(n))["choices"][0]["message"]["content"] for n in range(PROMPTS)]
    assert len(set(wanted)) > PROMPTS / 2

    def ask(seed):
        chance = random.Random(seed)
        number, kind = chance.randrange(PROMPTS), chance.random()
        if kind < 0.15:
            with server.start(CHAT, question(number) | {"stream": True, "max_tokens": 200, "ignore_eos": True}) as sent:
                if kind < 0.08:
                    sent.getresponse().readline()
        elif kind < 0.6:
            assert joined(server.stream(CHAT, question(number)), "content") == wanted[number]
        else:
            assert server.json(CHAT, question(number))["choices"][0]["message"]["content"] == wanted[number]

    memory = []
    with serving(sluice, model, "--io", "buffered", "--queue", 256) as server, ThreadPoolExecutor(CLIENTS) as pool:
        for start in range(0, REQUESTS, REQUESTS // 4):
            list(pool.map(ask, range(start, start + REQUESTS // 4)))
            server.wait_for(requests_running=0, requests_waiting=0)
            memory.append(server.metrics()["resident_bytes"] / 2**20)
        metrics = server.metrics()
    print("resident MiB after each quarter:", memory, "abandoned:", metrics["requests_abandoned_total"])
    assert metrics["requests_abandoned_total"] > 0 and metrics["requests_failed_total"] == 0
    # AddressSanitizer holds on to what is freed, and reports leaks itself.
    if b"__asan_init" not in Path(sluice.program).read_bytes():
        assert memory[-1] - memory[0] < 3


def random_request(chance):
    """Prompts share openings of any length, and some replies cross several pages."""
    prompt = random.Random(chance.randrange(2)).choices(range(256), k=chance.choice([0, 20, 230, 300]))
    prompt += chance.choices(range(256), k=chance.choice([1, 9, 100]))
    body = {"prompt": prompt, "max_tokens": chance.choice([1, 30, 600]), "n": chance.choice([1, 1, 3])}
    return body | {
        "seed": chance.randrange(99),
        "temperature": chance.choice([0, 1]),
        "logprobs": 1,
        "ignore_eos": True,
    }


@pytest.mark.parametrize("seed", range(6))
def test_a_crowd_under_a_tight_budget_gets_the_bits_of_each_alone(sluice, seed):
    chance = random.Random(seed)
    model = models.bulky(sluice, ["qwen3_moe", "qwen3_5_moe_text", "gpt_oss"][seed % 3])
    bodies = [random_request(chance) for _ in range(9)]
    with serving(sluice, model, "--ctx", 1024, "--parallel", 1, "--draft", "off") as alone:
        wanted = [alone.json(TEXT, body)["choices"] for body in bodies]

    def ask(number):
        with server.start(TEXT, bodies[-number] | {"stream": True}) as left:
            left.getresponse().read(number * 100)
        return server.json(TEXT, bodies[number])["choices"]

    flags = ("--ctx", 1024, "--max-body", "64K", "--io", chance.choice(["direct", "buffered", "mmap"]))
    flags += ("--draft", chance.choice(["auto", "lookup"]), "--parallel", chance.choice([3, 64]))
    budget = least_budget(sluice, "serve", model, "--threads", 1, *flags) + [5, 11][seed // 3]
    with serving_within(sluice, budget, model, *flags) as server, ThreadPoolExecutor(len(bodies)) as pool:
        assert list(pool.map(ask, range(len(bodies)))) == wanted
        metrics = server.metrics()
    print("evictions:", metrics["evictions_total"], "steps:", metrics["decode_steps_total"])
    assert metrics["requests_failed_total"] == 0
