"""However `save_pretrained` ends, the folder loads as wholly old or wholly new."""

import contextlib
import errno
import itertools
import os
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from packaging.version import Version

import shardviz as sv
from shardviz._torch.prepare import saving
from shardviz._torch.prepare.install import placement_of
from support import ROOT, llama_config

STEPS = ("replace", "rename", "link", "symlink", "unlink", "mkdir", "rmdir")
SHARDED, RESHARDED, SINGLE = {"max_shard_size": "5KB"}, {"max_shard_size": "3KB"}, {}
VARIANT = {"variant": "fp16"}


def model_of(seed, rank=None):
    """Its config differs with the seed too."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 16, "num_hidden_layers": 1}
    model = hf.LlamaForCausalLM(llama_config(**sizes, rms_norm_eps=0.1**seed))
    if rank is None:
        return model
    del model.name_or_path  # or peft 0.20 looks for the base model's config on the hub
    config = peft.LoraConfig(r=rank, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    model.add_adapter("other", config)
    return model


def prepared(model):
    return sv.Mesh.fsdp_mesh().prepare(model)


def contents(model):
    weights = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    return model.config.rms_norm_eps, weights


def loaded(folder, variant=None):
    return contents(hf.AutoModelForCausalLM.from_pretrained(folder, variant=variant))


def loaded_adapters(folder):
    model = peft.PeftModel.from_pretrained(model_of(0), folder)
    model.load_adapter(folder, "other", subfolder="other")
    return contents(model)


def files(folder):
    """With directories and symlinks, so that any leftover shows."""
    return {
        str(path.relative_to(folder)): path.is_symlink() or path.is_dir() or path.read_bytes()
        for path in folder.rglob("*")
    }


def around_each_step(patch, action):
    """Calls `action` before and after each change to a directory."""
    is_acting = False

    def act():
        nonlocal is_acting
        if not is_acting:
            is_acting = True
            try:
                action()
            finally:
                is_acting = False

    def watched(original):
        def step(*args, **kwargs):
            act()
            original(*args, **kwargs)
            act()

        return step

    for name in STEPS:
        patch.setattr(os, name, watched(getattr(os, name)))


def after_each_kill(save, folder):
    """Copies of the folder in every state that it passes through, as SIGKILL would leave it."""
    copies, states = [], []

    def snapshot():
        links = {path: path.readlink() for path in folder.rglob("*") if path.is_symlink()}
        if (state := (files(folder), links)) not in states:
            states.append(state)
            copy = folder.with_name(f"{folder.name}-{len(copies)}")
            copies.append(shutil.copytree(folder, copy, symlinks=True))

    with pytest.MonkeyPatch.context() as patch:
        around_each_step(patch, snapshot)
        save(folder)
    return copies


def replaying(model, source):
    """Saves as the prepared model does, but quickly: by copying files that are already written."""

    def write(path):
        for file in filter(Path.is_file, source.rglob("*")):
            (target := path / file.relative_to(source)).parent.mkdir(exist_ok=True)
            target.write_bytes(file.read_bytes())

    return lambda folder: saving.save(placement_of(model), write, folder)


def assert_atomic(tmp_path, old, old_options, new, new_options, load):
    folder, expected = tmp_path / "model", tmp_path / "expected"
    old.save_pretrained(folder, **old_options)
    new.save_pretrained(expected, **new_options)
    for each in (folder, expected):
        (each / "notes").mkdir()
        (each / "notes/model.safetensors").write_text("the user's own")
        (each / "model.bf16.safetensors").write_text("another variant")
    ages = [load(folder), load(expected)]
    assert ages[0] != ages[1]
    new = prepared(new)
    copies = after_each_kill(lambda path: new.save_pretrained(path, **new_options), folder)
    assert files(folder) == files(expected)
    found = [ages.index(load(copy)) for copy in copies]
    assert found == sorted(found)
    assert set(found) == {0, 1}
    for copy in copies:
        replaying(new, expected)(copy)
        assert files(copy) == files(expected)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (SHARDED, SHARDED),
        (SINGLE, SHARDED),
        (SHARDED | VARIANT, SINGLE | VARIANT),
        (SHARDED, SINGLE),
        (SHARDED, RESHARDED),
        (SINGLE, SINGLE),
        (SINGLE | VARIANT, SHARDED | VARIANT),
    ],
    ids=str,
)
def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(tmp_path, old, new):
    def load(folder):
        return loaded(folder, new.get("variant"))

    assert_atomic(tmp_path, model_of(1), old, model_of(2), new, load)


@pytest.mark.parametrize("options", [{}, {"safe_serialization": False}], ids=str)
def test_a_kill_at_any_step_leaves_the_old_adapters_or_the_new(tmp_path, options):
    assert_atomic(tmp_path, model_of(1, 2), {}, model_of(2, 4), options, loaded_adapters)


def test_a_kill_while_an_adapter_joins_its_base_model(tmp_path):
    model_of(1).save_pretrained(folder := tmp_path / "model")
    old = loaded(folder)
    copies = after_each_kill(prepared(model_of(1, 2)).save_pretrained, folder)
    ages = [old, loaded(folder)]
    assert {ages.index(loaded(copy)) for copy in copies} == {0, 1}
    assert not any((copy / "adapter_config.json").is_symlink() for copy in copies)


def test_a_supported_transformers_still_takes_a_dangling_link_for_an_adapter():
    """5.15 does and 5.27.1 doesn't. When that is the oldest, `staging.commit` needs no `last`."""
    oldest = re.search(r'"transformers>=([\d.]+)', (ROOT / "pyproject.toml").read_text())[1]
    assert Version(oldest) < Version("5.27.1")


def test_a_kill_while_cleaning_up_after_a_kill(tmp_path):
    model_of(1).save_pretrained(folder := tmp_path / "model")
    model_of(2).save_pretrained(expected := tmp_path / "expected", **SHARDED)
    ages, save = [loaded(folder), loaded(expected)], replaying(prepared(model_of(2)), expected)
    for copy in after_each_kill(save, folder)[::3]:
        assert all(loaded(again) in ages for again in after_each_kill(save, copy))


def unsupported(*_, **__):
    raise OSError(errno.EOPNOTSUPP, "Operation not supported")


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("missing", [None, "link", "symlink"])
def test_an_exception_at_any_step(tmp_path, monkeypatch, error, missing):
    old, new, folder = tmp_path / "old", tmp_path / "new", tmp_path / "model"
    model_of(1).save_pretrained(old, **SHARDED)
    model_of(2).save_pretrained(new, **SHARDED)
    save, ages = replaying(prepared(model_of(2)), new), [files(old), files(new)]
    if missing:
        monkeypatch.setattr(os, missing, unsupported)
    for failing in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(old, folder)
        steps = itertools.count()

        def fail(steps=steps, failing=failing):
            if next(steps) == failing:
                raise error

        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(error):
            around_each_step(patch, fail)
            save(folder)
        readable = (path for path in folder.iterdir() if path.is_file())
        assert {path.name: path.read_bytes() for path in readable} in ages
        save(folder)
        assert files(folder) == files(new)
        if next(steps) <= failing:
            break
    assert failing > 10


def test_without_symlinks_a_kill_never_leaves_a_mix(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "symlink", unsupported)
    model_of(1).save_pretrained(folder := tmp_path / "model", **SHARDED)
    new, ages = prepared(model_of(2)), [contents(model_of(1)), contents(model_of(2))]
    for copy in after_each_kill(lambda path: new.save_pretrained(path, **SHARDED), folder):
        with contextlib.suppress(OSError):
            assert loaded(copy) in ages
    assert loaded(folder) == ages[1]


@pytest.mark.parametrize("name", [".", "../link"])
def test_the_folder_stays_the_same_directory(tmp_path, monkeypatch, name):
    model_of(1).save_pretrained(folder := tmp_path / "model", **SHARDED)
    (tmp_path / "link").symlink_to("model")
    # The hub's cache holds links to files that other snapshots share.
    blob = (folder / "config.json").rename(tmp_path / "blob")
    (folder / "config.json").symlink_to("../blob")
    before = blob.read_bytes()
    monkeypatch.chdir(folder)
    prepared(model_of(2)).save_pretrained(name, **SHARDED)
    assert loaded(".") == contents(model_of(2))
    assert (tmp_path / "link").is_symlink()
    assert blob.read_bytes() == before


def test_peft_adds_to_the_users_model_card(tmp_path):
    for side, model in {"cpu": model_of(1, 2), "mesh": prepared(model_of(1, 2))}.items():
        (tmp_path / side).mkdir()
        (tmp_path / side / "README.md").write_text("My own words")
        model.save_pretrained(tmp_path / side)
    assert files(tmp_path / "mesh") == files(tmp_path / "cpu")


def test_two_saves_to_one_folder_take_turns(tmp_path):
    placement, start = placement_of(prepared(model_of(0))), threading.Barrier(2)

    def save(letter):
        def write(path):
            for number in range(20):
                Path(path, str(number)).write_text(letter)

        start.wait(60)
        for _ in range(10):
            saving.save(placement, write, tmp_path)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(save, "ab"))
    assert list(files(tmp_path).values()) in ([b"a"] * 20, [b"b"] * 20)


def test_a_failed_upload_leaves_the_new_files(tmp_path):
    def save_pretrained(path, push_to_hub, repo_id=None, state_dict=None):
        Path(path, "config.json").write_text("new")
        if push_to_hub:
            raise ConnectionError(repo_id)

    placement = placement_of(prepared(model_of(0)))
    with pytest.raises(ConnectionError, match=r"^my-model$"):
        saving.save(placement, save_pretrained, tmp_path / "my-model", push_to_hub=True)
    assert files(tmp_path / "my-model") == {"config.json": b"new"}
