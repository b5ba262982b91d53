"""Waves of 20 clients, some leaving and some malformed: python benchmarks/server_load.py MODEL.pte [WAVES]"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

import openai
import psutil
from harness import CLI, table

PROMPTS = Path(__file__).with_name("prompts.txt").read_text().splitlines()[:20]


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


if __name__ == "__main__":
    with subprocess.Popen(
        [*CLI, "serve", "-m", sys.argv[1], "--port", "0"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving")).split()[-1]
            one, rows = partial(ask, openai.OpenAI(base_url=url, api_key="none", max_retries=0)), []
            alone = list(map(one, range(20)))
            for wave in range(int(sys.argv[2]) if sys.argv[2:] else 5):
                with ThreadPoolExecutor(20) as pool:
                    same = sum(a == b for a, b in zip(pool.map(one, range(20)), alone, strict=True))
                rows.append(
                    [wave + 1, same, f"{psutil.Process(server.pid).memory_info().rss / 1e6:.0f}"]
                )
        finally:
            server.terminate()
    table("Wave | Of 20, the same as alone | Server's MB", rows)
