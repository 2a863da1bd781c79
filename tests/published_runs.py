"""Training runs whose speed others have published. docs/estimates.md gives the sources."""

from typing import NamedTuple

import shardviz as sv
from compiled_jobs import llama
from shardviz._models import configs


class Run(NamedTuple):
    name: str
    model: object
    chip: str
    fsdp: int
    tensor: int
    job: sv.Training
    tokens_per_chip: float

    def estimated_rate(self):
        sizes = {"data": self.fsdp, "model": self.tensor}
        plan = sv.plan(self.model, sizes, chip=self.chip, job=self.job)
        return plan.estimate.tokens_per_second / (self.fsdp * self.tensor)

    def best(self):
        return sv.search(self.model, self.job, chip=self.chip, devices=self.fsdp * self.tensor)[0]


def maxtext(hidden, heads, wide, layers):
    return configs.config_of(llama(32_000, hidden, wide, layers, heads, heads))


def job(batch, sequence, remat):
    return sv.Training(batch, sequence, remat, microbatches=1)


RUNS = [
    Run("MaxText 32B", maxtext(8192, 64, 28_672, 32), "v5e", 256, 1, job(1024, 2048, "full"), 678),
    Run("MaxText 128B", maxtext(8192, 128, 57_344, 64), "v5e", 16, 16, job(256, 2048, "full"), 142),
    Run("MaxText 64B", maxtext(8192, 64, 28_672, 64), "v5p", 16, 4, job(192, 2048, "dots"), 832),
    Run(
        "MaxText 256B", maxtext(16_384, 128, 57_344, 64), "v5p", 64, 8, job(512, 2048, "dots"), 207
    ),
    Run(
        "MaxText 512B",
        maxtext(16_384, 128, 57_344, 128),
        "v5p",
        64,
        8,
        job(1024, 2048, "full"),
        96.6,
    ),
    Run("MaxText Llama 3.1 8B", "llama-3.1-8b", "v6e", 256, 1, job(1024, 8192, "full"), 7207),
    Run("MaxText Llama 3.1 70B", "llama-3.1-70b", "v6e", 256, 1, job(1280, 8192, "full"), 960),
    Run("torchtitan Llama 3.1 8B", "llama-3.1-8b", "h100", 8, 1, job(16, 8192, "dots"), 6667),
    Run("torchtitan Llama 3.1 70B", "llama-3.1-70b", "h100", 32, 8, job(512, 8192, "full"), 597),
]
