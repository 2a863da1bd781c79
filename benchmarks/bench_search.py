"""A search on 8,192 chips, once the model is read, beside one plan of its winner."""

import shardviz as sv
from measure import best_of, run
from shardviz._core.hardware import CHIPS
from shardviz._models import builtin_models, configs
from shardviz._planner.planner import Planner, Terms
from shardviz._planner.searching import Searcher


def measure(title, model, devices):
    job = sv.Training(8192, 4096)
    terms = Terms("bfloat16", "adam", "v5p", job)

    def read():
        planner = Planner(model)
        return planner, planner.shapes(terms.dtype), planner.work(terms)

    reading, (planner, shapes, work) = best_of(2, read)
    searching, ranked = best_of(
        3, lambda: Searcher(shapes, work, job, CHIPS["v5p"], "adam").ranked(devices)
    )
    sharder = sv.ParallelSharder(*ranked[0].strategy[:4])
    planning, _ = best_of(3, lambda: planner.plan(ranked[0].sizes, sharder, terms))
    print(
        f"{title} on {devices:,}: read in {reading:.2f} s, {len(ranked):,} choices in "
        f"{searching:.2f} s, {searching / planning:.1f}× one plan"
    )


def main():
    quarter = builtin_models.builtin_model("llama-3.1-405b").config | {"num_hidden_layers": 32}
    measure("Llama 405B", "llama-3.1-405b", 8192)
    measure("Llama 405B", "llama-3.1-405b", 1024)
    measure("32 of its 126 layers", configs.config_of(quarter), 8192)
    measure("DeepSeek-V3", "deepseek-v3", 8192)


run(main)
