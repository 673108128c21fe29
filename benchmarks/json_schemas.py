"""How exactly schemas are held: which instances of the JSON Schema Test Suite the compiled grammars accept.

    python benchmarks/json_schemas.py JSON-Schema-Test-Suite/tests/draft2020-12 [--verbose]

It needs no model. Each instance is written as `json.dumps` writes it and fed a byte at a time, so a valid one is missed
if it orders its properties or spells a number otherwise than the grammar. Exits with 1 if an invalid one is accepted.
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from spillover.workers.grammar.sidecar import compile_constraint
from spillover.workers.messages import Constraint


def accepts(matcher: LLMatcher, instance: Any) -> bool:
    matcher, tokens = matcher.deep_copy(), list(json.dumps(instance, ensure_ascii=False).encode())
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="the suite's folder for one draft; its subfolders are not read")
    parser.add_argument("--verbose", action="store_true", help="list each refused schema and missed valid instance")
    args = parser.parse_args()
    if not (paths := sorted(args.folder.glob("*.json"))):
        parser.error(f"{args.folder} holds no .json file")

    tokenizer, counts = LLTokenizer("byte"), Counter[str]()
    for path in paths:
        for case in json.loads(path.read_bytes()):
            name = f"{path.stem}: {case['description']}"
            counts["schemas"] += 1
            try:
                matcher = compile_constraint(tokenizer, Constraint("json_schema", json.dumps(case["schema"])))
            except ValueError as error:
                if args.verbose:
                    print(f"refused   {name}: {' '.join(str(error).split())}")
                continue
            counts["compiled"] += 1
            for test in case["tests"]:
                kind, is_accepted = "valid" if test["valid"] else "invalid", accepts(matcher, test["data"])
                counts.update({kind: 1, f"{kind} accepted": int(is_accepted)})
                if is_accepted != test["valid"] and (is_accepted or args.verbose):
                    print(f"{'ACCEPTED' if is_accepted else 'missed':9} {name}: {test['description']}")

    print(f"{counts['compiled']} of {counts['schemas']} schemas compile. Of their instances, the grammars accept")
    for kind in "valid", "invalid":
        print(f"  {counts[f'{kind} accepted']} of {counts[kind]} {kind}")
    return int(counts["invalid accepted"] > 0)


if __name__ == "__main__":
    sys.exit(main())
