"""Prints the table of docs/estimates.md: PYTHONPATH=tests python tests/estimate_table.py"""

import json

from compiled_jobs import FIGURES, JOBS
from published_runs import RUNS


def percent(share):
    return f"{share:+.0%}".replace("-", "−") if round(share, 2) else "0%"


def rows():
    for job in JOBS:
        told, found = json.loads(FIGURES.read_text())[str(job)], job.estimate().peak_nbytes
        least, most = (f"{told[name] / 2**30:.1f}" for name in ("peak", "most"))
        true = f"{least} to {most} GiB" if told["fits"] else f"{least} GiB, refused"
        off = found / min(max(found, told["peak"]), told["most"]) - 1
        sizes = " × ".join(f"{axis}={n}" for axis, n in job.sizes.items() if n > 1)
        setting = f"{job.chip}, {sizes}", f"{job.batch:,} × {job.sequence:,}, {job.remat}"
        yield (
            f"{job.model}, {job.step}",
            *setting,
            f"{found / 2**30:.1f} GiB",
            true,
            percent(off),
            "",
        )
    for run in RUNS:
        job, rate, best = run.job, run.estimated_rate(), run.best()
        sizes = f"data={run.fsdp}" + f" × model={run.tensor}" * (run.tensor > 1)
        setting = f"{run.chip}, {sizes}", f"{job.batch:,} × {job.sequence:,}, {job.remat}"
        gain = best.estimate.tokens_per_second / (rate * run.fsdp * run.tensor) - 1
        ours = " × ".join(f"{axis}={n}" for axis, n in best.mesh_sizes.items())
        ours = f"{ours}, {percent(gain)}" if best.estimate.fits else "None fits"
        rates = (f"{each:,.0f} tokens/s" for each in (rate, run.tokens_per_chip))
        yield run.name, *setting, *rates, percent(rate / run.tokens_per_chip - 1), ours


def table():
    head = "Job", "Hardware", "Batch and remat", "Estimate", "True", "Off by", "Our best mesh"
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * 7, *rows()))


if __name__ == "__main__":
    print(table())
