"""The agent libraries, with their defaults, against `serve`.

python benchmarks/clients.py [MODEL.pte]
"""

import os
import sys

from client_programs import NO_TRACING, PROGRAMS, Report, round_trip
from harness import table
from served import model_path, serving

TASKS = {"Oslo": 7, "Lima": 19, "Cairo": 31, "Osaka": 12, "Perth": 24}


def counts(program: str) -> list[int]:
    """Round trips that called the tool and gave a typed answer, and of those, right ones."""
    finished = right = 0
    for city, celsius in TASKS.items():
        try:
            asked, report = round_trip(program, city, celsius)
        except Exception as error:
            print(f"{program}, {city}: {error!r}", file=sys.stderr)
            continue
        finished += bool(asked) and isinstance(report, Report)
        right += city in asked and report == Report(city=city, celsius=celsius)
    return [finished, right]


if __name__ == "__main__":
    with serving(model_path()) as (url, _):
        os.environ.pop("OPENAI_API_BASE", None)  # which LangChain would prefer
        os.environ |= NO_TRACING | {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none"}
        rows = ([program, *counts(program)] for program in PROGRAMS)
        table(f"Client | Of {len(TASKS)}, finished | Right", rows)
