"""Waves of 20 clients, some leaving and some malformed.

python benchmarks/server_load.py MODEL.pte [WAVES]
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

import openai
import psutil
from harness import table
from served import serving

CLIENTS = 20
PROMPTS = Path(__file__).with_name("prompts.txt").read_text().splitlines()[:CLIENTS]


def ask(client: openai.OpenAI, index: int) -> str | None:
    request = {
        "model": "any",
        "messages": [{"role": "user", "content": PROMPTS[index]}],
        "seed": index,
    }
    if index % 5 == 0:
        try:
            client.chat.completions.create(**request, n=2)
        except openai.BadRequestError as error:
            return error.param
    if index % 5 == 1:
        with client.chat.completions.create(**request, stream=True) as stream:
            return str(len(list(islice(stream, 2))))
    return client.chat.completions.create(**request, max_tokens=12).choices[0].message.content


def measure(url: str, pid: int, waves: int) -> list[list]:
    answer = partial(ask, openai.OpenAI(base_url=url, api_key="none", max_retries=0))
    alone = [answer(index) for index in range(CLIENTS)]
    rows = []
    for wave in range(1, waves + 1):
        with ThreadPoolExecutor(CLIENTS) as pool:
            together = list(pool.map(answer, range(CLIENTS)))
        same = sum(a == b for a, b in zip(together, alone, strict=True))
        megabytes = psutil.Process(pid).memory_info().rss / 1e6
        rows.append([wave, same, f"{megabytes:.0f}"])
    return rows


def main() -> None:
    waves = int(sys.argv[2]) if sys.argv[2:] else 5
    with serving(sys.argv[1]) as (url, pid):
        rows = measure(url, pid, waves)
    table(f"Wave | Of {CLIENTS}, the same as alone | Server's MB", rows)


if __name__ == "__main__":
    main()
