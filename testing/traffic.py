"""Seeded requests of every sort from many clients at once, each reply checked against the library."""

import asyncio
import json
import random
from collections import Counter

import aiohttp

from testing import tiny

ROUTES = ["/v1/score", "/get_reward", "/classify", "/pooling", "/v1/rerank"]
MAX_BODY = 100_000
_SORTS = {"good": 70, "too long": 6, "malformed": 6, "oversized": 6, "abandoned": 8, "cut short": 4}
_STATUSES = {"good": 200, "too long": 400, "malformed": 400, "oversized": 413}


def request(route, tokenizer, prompt, response):
    chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
    text = tokenizer.apply_chat_template(chat, tokenize=False)
    opening = tokenizer.apply_chat_template(chat[:1], tokenize=False, add_generation_prompt=True)
    return {
        "/v1/score": {"prompts": prompt, "responses": [response]},
        "/get_reward": {"query": [text], "prompts": [opening], "labels": [None]},
        "/v1/rerank": {"query": prompt, "documents": [response]},
    }.get(route, {"input": text, "use_activation": False})


def score_in(reply):
    if "scores" in reply:
        return reply["scores"][0]
    [first] = reply.get("results") or reply["data"]
    return first["relevance_score"] if "results" in reply else (first.get("probs") or first["data"])[-1]


def raw(route, body):
    head = f"POST {route} HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n".encode() + body


def send_mixed(server, library, routes, count, seed):
    """The count of each status; None is for those that did not wait for one."""
    generator = random.Random(seed)
    tokenizer = tiny.make_tokenizer()
    groups = [tiny.text(generator, generator.randint(5, 60)) for _ in range(count // 8 + 1)]
    prompts = [groups[at // 8] for at in range(count)]
    responses = [tiny.text(generator, 12) for _ in range(count)]
    sorts = generator.choices(list(_SORTS), list(_SORTS.values()), k=count)
    expected = library.score(prompts, responses)
    chosen = generator.choices(routes, k=count)
    work = iter(zip(sorts, chosen, prompts, responses, expected, strict=True))
    statuses = Counter()

    async def client(session):
        for sort, route, prompt, response, score in work:
            response += {"too long": " stone" * 5000, "oversized": " " * MAX_BODY}.get(sort, "")
            body = json.dumps(request(route, tokenizer, prompt, response)).encode()
            if sort not in _STATUSES:
                _, writer = await asyncio.open_connection("127.0.0.1", server.port)
                writer.write(raw(route, body)[: -5 if sort == "cut short" else None])
                await asyncio.sleep(0.002)
                writer.close()
                statuses[None] += 1
                continue
            async with session.post(server.url + route, data=body[: -1 if sort == "malformed" else None]) as reply:
                gets_floor = (sort, route) == ("too long", "/get_reward")
                assert reply.status == (200 if gets_floor else _STATUSES[sort]), await reply.text()
                assert not gets_floor or score_in(await reply.json()) < min(expected)
                assert sort != "good" or abs(score_in(await reply.json()) - score) < 1e-4
                statuses[reply.status] += 1

    async def run():
        async with aiohttp.ClientSession(headers={"Content-Type": "application/json"}) as session:
            await asyncio.gather(*(client(session) for _ in range(32)))

    asyncio.run(run())
    return statuses


def assert_no_slot_is_lost(server, reward):
    server.wait_for_queue(0)
    server.json("/v1/score", {"prompts": "last", "responses": ["one"]})  # No abandoned step runs after this.
    [scheduler] = reward.engine.schedulers.values()
    assert scheduler.cache.cached_tokens > 1000
    assert scheduler.cache.free_slots + scheduler.cache.cached_tokens == scheduler.budget.cache_tokens
