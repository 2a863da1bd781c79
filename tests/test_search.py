"""A ranking's entries are the plans that they claim to be, in the right order."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardviz as sv
from architectures import tiny_model
from published_runs import RUNS
from shardviz._api.cli import main
from shardviz._planner.planner import Planner, Terms
from shardviz._sharding.sharders.parallel import ParallelSharder
from support import Drawn, llama, llama_config

SMALL = llama_config(dtype="bfloat16", num_hidden_layers=4)

EXPLAINED = ("MaxText 128B", "MaxText 512B", "MaxText Llama 3.1 70B", "torchtitan Llama 3.1 70B")
"""docs/estimates.md says why each of these runs differs from our best."""


@pytest.fixture(scope="module")
def planners():
    import peft

    lora = peft.get_peft_model(llama(), peft.LoraConfig(r=4, target_modules=["v_proj", "up_proj"]))
    return [Planner(model) for model in (SMALL, lora, tiny_model("deepseek_v3")[0])]


@settings(max_examples=40)
@given(data=st.data())
def test_a_score_is_the_estimate_of_the_whole_plan(planners, data):
    planner = data.draw(st.sampled_from(planners))
    job = data.draw(st.sampled_from([sv.Training(48, 64), sv.Serving(48, 64, "int8")]))
    terms = Terms(chip=data.draw(st.sampled_from(["v5e", "h100"])), job=job)
    ranked = planner.searcher(terms).ranked(data.draw(st.sampled_from([1, 6, 8, 16])))
    assert planner.searcher(terms).first(ranked[0].devices) == ranked[0]
    sizes, strategy, score = ranked[data.draw(st.integers(0, len(ranked) - 1))]
    plan = planner.plan(sizes, ParallelSharder(*strategy[:4]), terms._replace(job=score.job))
    assert plan.estimate.memory == score.memory
    assert plan.estimate.time == pytest.approx(score.time)


def test_no_plan_by_hand_beats_the_first():
    planner, job = Planner("llama-3.2-1b"), sv.Training(32, 8192)
    ranking = sv.search("llama-3.2-1b", job, chip="v5e", devices=8)
    order = [(not e.estimate.fits, e.estimate.seconds * e.estimate.fits) for e in ranking]
    assert order == sorted(order)
    assert order[0][0] != order[-1][0]
    for width, zero in itertools.product((1, 2, 4, 8), (1, 3)):
        sharder = ParallelSharder("data", "model", zero=zero)
        plan = planner.plan(
            {"data": 8 // width, "model": width}, sharder, Terms(None, None, "v5e", job)
        )
        assert (
            not plan.estimate.fits or plan.estimate.seconds >= ranking[0].estimate.seconds * 0.999
        )
    shown = Drawn(ranking.to_html()).text
    for phrase in ("the fastest", "longer: waits for model", "doesn't fit", "Pipeline and context"):
        assert phrase in shown


def test_what_the_job_fixes_is_kept():
    ranking = sv.search(SMALL, sv.Training(32, 64, "dots", 2), chip="v5e", devices=8)
    assert {entry.job for entry in ranking} == {sv.Training(32, 64, "dots", 2)}
    assert {math.prod(entry.mesh_sizes.values()) for entry in ranking} == {8}
    assert {entry.sharder.zero for entry in ranking} == {1, 2, 3}
    assert len(ranking.records()) == len(ranking) == len(ranking[:])


def test_an_entrys_code_plans_it_again_and_runs_it():
    entry = sv.search(llama(), sv.Training(8, 8, "full"), chip="v5e", devices=4, dtype="bf16")[0]
    exec(entry.code, names := {"model": llama()})
    assert isinstance(entry, sv.Layout)
    assert not sv.diff(entry, names["plan"])
    model, optimizer = names["set_up"](llama())
    tokens = torch.ones(8, 8, dtype=torch.long)
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    held = sv.layout({"model": model, "optimizer": optimizer})
    assert held.max_device_nbytes == entry.max_device_nbytes


def test_the_fewest_chips_and_what_would_fit():
    job = sv.Serving(64, 32768)
    ranking = sv.search("llama-3.1-8b", job, chip="v5e")
    assert (math.prod(ranking[0].mesh_sizes.values()), ranking[0].estimate.fits) == (32, True)
    assert "the fewest that hold it" in str(ranking)
    fewer = sv.search("llama-3.1-8b", job, chip="v5e", devices=16)
    assert fewer[0].estimate.peak_nbytes == min(entry.estimate.peak_nbytes for entry in fewer)
    with pytest.raises(
        sv.ShardingError, match=r"Nothing fits on 16 .* closest is .* on 32 devices"
    ):
        sv.check(fewer)
    hopeless = sv.search(SMALL, sv.Serving(1, 2**30), chip="v5e")
    assert "it takes shorter sequences" in hopeless.findings[0].detail


def test_bad_searches():
    job = sv.Training(7, 8)
    for options, message in [
        ({"chip": "24 GiB"}, "needs times"),
        ({"chip": "v5e", "devices": 0}, "whole number"),
        ({"chip": "v5e", "devices": 64}, r"multiple of 64 sequences, or use 1 or 4 or 8 devices"),
        ({"chip": "v5e", "dtype": "int8"}, "no weight to train"),
        ({"chip": "v5e", "optimizer": "lion"}, "'adam' or 'sgd'"),
    ]:
        with pytest.raises(ValueError, match=message):
            sv.search(SMALL, job, **options)


def test_the_command_line_and_files(capsys, tmp_path):
    SMALL.save_pretrained(tmp_path)
    search = ["search", str(tmp_path), "--chip", "h100", "--devices", "8"]
    for suffix in ("csv", "svg", "html"):
        output = tmp_path / f"ranking.{suffix}"
        assert main([*search, "--batch", "8", "--sequence", "64", "-o", str(output)]) == 0
        assert output.stat().st_size > 500
    assert "the fastest first" in capsys.readouterr().out
    assert main(search) == 2


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
def test_the_experts_meshes_are_near_our_best(run):
    best = run.best().estimate
    is_near = best.tokens_per_second < 1.1 * run.estimated_rate() * run.fsdp * run.tensor
    assert (is_near and best.fits) == (run.name not in EXPLAINED)


def test_quantised_weights_are_not_promised_to_run():
    entry = sv.search(SMALL, sv.Serving(8, 64), chip="v5e", devices=1, dtype="int4")[0]
    exec(entry.code, names := {"model": SMALL})
    assert names["plan"].estimate.time == pytest.approx(entry.estimate.time)
    assert "set_up" not in names
    assert "runs only dequantised ones" in str(entry)
