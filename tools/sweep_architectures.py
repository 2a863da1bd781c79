"""Shards a tiny version of each causal language model, and rewrites the table of what works.

With model types as arguments, it redoes only their rows. It fails if any gives wrong values.
"""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs/architectures.md"
HEADING = "## Results\n"
ROW = re.compile(r"^\| `(\S+)` \| (.*?) \| (.*?) \| (.*?) \|$", re.MULTILINE)
WORKERS, AT_A_TIME = 2, 12


def work(model_types: list[str]) -> None:
    import transformers

    import shardviz as sv
    from architectures import generation, outcome

    sv.ensure_devices(8, emulate=True)
    transformers.logging.set_verbosity_error()
    for model_type in model_types:
        verdict, detail = outcome(model_type)
        generates = generation(model_type) if verdict == "matches" else "–"
        print(json.dumps([model_type, verdict, generates, detail]), flush=True)


def outcomes(model_types: list[str]) -> dict[str, tuple[str, ...]]:
    """In a process of their own, since XLA can abort."""
    found: dict[str, tuple[str, ...]] = {}
    while rest := [each for each in model_types if each not in found]:
        command = [sys.executable, "-W", "ignore", __file__, "--work", *rest]
        lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
        done = [json.loads(line) for line in lines if line.startswith('["')]
        done += [[each, "raises", "–", "the process ends"] for each in rest[len(done) :][:1]]
        for model_type, *cells in done:
            print(model_type, *cells, flush=True)
            found[model_type] = tuple(" ".join(cell.replace("|", "/").split()) for cell in cells)
    return found


def main(chosen: list[str]) -> int:
    import transformers

    from architectures import model_types

    introduction, _, table = PAGE.read_text().partition(HEADING)
    rows = {name: tuple(cells) for name, *cells in ROW.findall(table) if chosen}
    chosen = chosen or model_types()
    batches = [chosen[start : start + AT_A_TIME] for start in range(0, len(chosen), AT_A_TIME)]
    with ThreadPoolExecutor(WORKERS) as pool:
        for found in pool.map(outcomes, batches):
            rows |= found
    count, generating = ([row[column] for row in rows.values()].count for column in (0, 1))
    built = len(rows) - count("not built")
    lines = [
        f"With transformers {transformers.__version__}, {count('matches')} of the {built} that "
        f"were built match ({count('matches') / built:.0%}), {count('raises')} raise, and "
        f"{count('wrong')} give wrong values.",
        f"Another {count('not built')} were not built. {generating('fixed cache')} generate on a "
        f"fixed cache, {generating('no cache')} on none, and {generating('compiles each token')} "
        "compile each token.\n",
        "| Model type | Result | Generating | Collectives, or the cause |\n|---|---|---|---|",
    ]
    in_order = sorted(rows.items(), key=lambda row: (row[1][0] != "matches", row[1][0], row[0]))
    lines += [f"| `{name}` | {' | '.join(cells)} |" for name, cells in in_order]
    PAGE.write_text(f"{introduction}{HEADING}\n" + "\n".join(lines) + "\n")
    return count("wrong") + generating("wrong")


if __name__ == "__main__":
    sys.exit(work(sys.argv[2:]) if sys.argv[1:2] == ["--work"] else main(sys.argv[1:]))
