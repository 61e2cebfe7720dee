"""What `doctor` says of many launch commands. Run it with the engine's own Python.

python -m benchmarks.recipes vllm|sglang FILE

Each line of the file is a JSON object with `engine`, `model` and `flags`, a list of words.
"""

import argparse
import importlib
import json
import os
import re
from collections import Counter

import msgspec

from shadow_core.base.peers import KEY_VARIABLE
from shadow_core.cli.verdict import Reading, judge
from shadow_core.in_engine.check import read_command


def verdict_on(engine, recipe):
    package = f"shadow_plugins.{engine}"
    preview = importlib.import_module(f"{package}.preview")
    reading = read_command(package, [recipe["model"], *recipe["flags"]])
    return judge(msgspec.convert(reading, Reading), preview.FAMILIES, preview.COST)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["vllm", "sglang"])
    parser.add_argument("file", type=argparse.FileType())
    args = parser.parse_args()
    os.environ.setdefault(KEY_VARIABLE, "a key, since some have several hosts")
    recipes = [recipe for recipe in map(json.loads, args.file) if recipe["engine"] == args.engine]
    verdicts = [verdict_on(args.engine, recipe) for recipe in recipes]
    counted = [verdict for verdict in verdicts if verdict["parsed"] and verdict["cache"] != "off"]
    accepted = [verdict for verdict in counted if verdict["accepted"]]
    reasons = (re.sub(r" of \S+ cannot.*", " is lacking", v["cache_reason"]) for v in accepted)
    result = {
        "engine": verdicts[0]["engine"],
        "commands": len(verdicts),
        "parsed, with a prefix cache": len(counted),
        "accepted": len(accepted),
        "cache": Counter(verdict["cache"] for verdict in accepted),
        "reasons": Counter(reasons),
        "refusals": Counter(refusal for verdict in counted for refusal in verdict["refused"]),
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
