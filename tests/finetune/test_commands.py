"""`shardwise finetune` and `shardwise generate`, on a tiny random model."""

import json
import re
import shutil
import signal
import time
from datetime import date

import numpy as np
import pytest
from support.launching import ROOT, run_python, started, succeeds
from support.tiny_chat import END, EOS, TEMPLATE, VOCABULARY, chat, write_jsonl, write_tokenizer

from shardwise import models
from shardwise._estimate.resources import free_memory
from shardwise._finetune import finetune
from shardwise._finetune.batches import Batches, hold_out, pack
from shardwise._finetune.examples import read_examples
from shardwise._finetune.output import Output
from shardwise._finetune.trainer import Trainer

pytestmark = pytest.mark.xdist_group("finetune")

FLAGS = ("--steps", 8, "--batch-size", 5, "--lr", 0.01)
TAUGHT = ("--steps", 40, "--batch-size", 5, "--lr", 0.02)


@pytest.fixture(scope="module")
def reference(tiny, shardwise, tmp_path_factory):
    """The folder of an unbroken run in one process, which takes each batch whole."""
    output = tmp_path_factory.mktemp("reference") / "tuned"
    assert shardwise(*tiny.arguments(output, *FLAGS)).status == 0
    return output


@pytest.fixture(scope="module")
def taught(tiny, shardwise, tmp_path_factory):
    output = tmp_path_factory.mktemp("taught") / "tuned"
    assert shardwise(*tiny.arguments(output, *TAUGHT)).status == 0
    return output


@pytest.fixture
def assert_same_losses(logged):
    def check(output, expected):
        for name in ("loss", "val_loss", "grad_norm", "lr"):
            np.testing.assert_allclose(logged(output, name), logged(expected, name), rtol=2e-4)

    return check


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def split(tiny):
    return hold_out(read_examples([tiny.data], models.load_tokenizer(tiny.model), VOCABULARY), 0.2, seed=0)


def signal_at_step(monkeypatch, step, number):
    take_step = finetune._take_step

    def signalled(trainer, batch, current):
        if current == step:
            signal.raise_signal(number)
        return take_step(trainer, batch, current)

    monkeypatch.setattr(finetune, "_take_step", signalled)


def test_the_validation_loss_is_that_of_each_example_alone_and_falls(tiny, reference, logged):
    def loss_of(model):
        terms = []
        for ((ids, labels),) in (example.sequences for example in split(tiny)[1]):
            logits = model(np.pad(ids, (0, 48 - len(ids)))[None]).logits.numpy()[0].astype(np.float64)
            surprise = np.log(np.exp(logits).sum(-1, keepdims=True)) - logits
            terms += [surprise[position, label] for position, label in enumerate(labels[1:]) if label >= 0]
        return np.mean(terms)

    model, (before, *_, after) = models.from_pretrained(tiny.model), logged(reference, "val_loss")[:, 1]
    assert before == pytest.approx(loss_of(model), rel=1e-5)
    models.load_lora(model, reference)
    assert after == pytest.approx(loss_of(model), rel=1e-5) and after < before - 0.5


@pytest.mark.slow
def test_micro_batches_change_no_loss(tiny, shardwise, reference, assert_same_losses, tmp_path):
    result = shardwise(*tiny.arguments(tmp_path, *FLAGS, "--micro-batch", 2, "--recompute"))
    assert re.search(r"with 2 row\(s\) at once on a rank, recomputed", result.err)
    assert re.search(r"step 8/8 .* left, loss .* tokens/s", result.err)
    assert_same_losses(tmp_path, reference)


def test_a_stopped_run_resumes_on_three_ranks(tiny, shardwise, reference, assert_same_losses, tmp_path, monkeypatch):
    arguments = tiny.arguments(tmp_path, *FLAGS, "--resume")
    for step, number in [(1, signal.SIGTERM), (3, signal.SIGINT)]:
        signal_at_step(monkeypatch, step, number)
        result = shardwise(*arguments)
        assert (result.status, result.out) == (0, f"stopped and saved after step {step}; add --resume to go on\n")
    assert "has not finished" in shardwise("generate", tmp_path, "--prompt", "red").status
    result = succeeds("-m", "shardwise", *arguments, "--micro-batch", 1, ranks=3, warm=True)
    assert result.stdout.count("wrote the adapter") == result.stderr.count("resuming after step 3") == 1
    assert_same_losses(tmp_path, reference)


@pytest.mark.slow
def test_a_run_resumes_on_a_later_day(tiny, shardwise, tmp_path):
    model = write_tokenizer(shutil.copytree(tiny.model, tmp_path / "model"), "{{ strftime_now('%Y') }}" + TEMPLATE)
    arguments = ["finetune", model, "--data", tiny.data, "--output", tmp_path / "tuned", "--steps"]
    assert shardwise(*arguments, 1, "--date", date(2001, 2, 3)).status == 0
    result = shardwise(*arguments, 2, "--resume")
    assert result.status == 0 and "the run was to have 1 steps" in result.err


@pytest.mark.slow
def test_a_run_does_not_resume_as_another(tiny, shardwise, reference, tmp_path):
    output, other = shutil.copytree(reference, tmp_path / "tuned"), shutil.copytree(tiny.model, tmp_path / "other")
    models.merge_lora(models.load_lora(models.from_pretrained(tiny.model), reference)).save_pretrained(other)
    more = write_jsonl(tmp_path / "more.jsonl", [{"text": "sun and moon"}])
    before, arguments = contents(output), tiny.arguments(output, *FLAGS, "--resume")
    for changed, message in [
        ([*arguments, "--batch-size", 4], "another --batch-size: 5 then, and 4 now"),
        ([*arguments, "--lora-rank", 4], "another --lora-rank"),
        ([*arguments, "--full"], "another --full"),
        ([*arguments, "--data", more], "another --data"),
        (["finetune", other, *arguments[2:]], "another --model"),
        ([*arguments, "--steps", 3], "has taken 8 steps already"),
    ]:
        assert message in shardwise(*changed).status
    assert contents(output) == before


def test_a_folder_that_the_command_did_not_make_is_never_written_to(tiny, shardwise, tmp_path):
    (tmp_path / "finetune.json").write_text("{}")
    before = contents(tmp_path) | contents(tiny.model)
    for flags in ([], ["--overwrite"], ["--resume"]):
        for folder in (tmp_path, tiny.model):
            assert "did not make that folder" in shardwise(*tiny.arguments(folder, *flags)).status
    assert "not a folder" in shardwise(*tiny.arguments(tmp_path / "finetune.json" / "tuned")).status
    assert contents(tmp_path) | contents(tiny.model) == before


def test_its_own_folder_is_replaced_only_on_request(tiny, shardwise, reference, logged, tmp_path, monkeypatch):
    output = shutil.copytree(reference, tmp_path / "tuned")
    (output / "notes.txt").write_text("mine")
    adapter = (output / "adapter_model.safetensors").read_bytes()
    assert "add --resume to go on with that, or --overwrite" in shardwise(*tiny.arguments(output)).status
    with Output(output) as running:
        running.check([], resume=True, overwrite=False)
        assert "another run is writing" in shardwise(*tiny.arguments(output, "--overwrite")).status

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda self, batch: (float("nan"), 1.0))
        assert "try a lower --lr" in shardwise(*tiny.arguments(output, "--overwrite")).status
    assert (output / "adapter_model.safetensors").read_bytes() == adapter
    question = ("generate", output, "--prompt", "red", "--max-new-tokens", 1)
    assert "an earlier run's result" in shardwise(*question).err
    assert "add --resume or --overwrite" in shardwise(*tiny.arguments(output)).status
    assert shardwise(*tiny.arguments(output, "--resume", "--steps", 1)).status == 0
    assert "earlier" not in shardwise(*question).err
    shutil.rmtree(output / "checkpoint")
    assert "no checkpoint to resume from" in shardwise(*tiny.arguments(output, "--resume")).status

    assert shardwise(*tiny.arguments(output, "--overwrite", "--full", "--steps", 1)).status == 0
    assert not [*output.glob("adapter*")] and (output / "notes.txt").read_text() == "mine" and len(logged(output)) == 1
    assert "which it reads" in shardwise("finetune", output, *tiny.arguments(output, "--overwrite")[2:]).status


@pytest.mark.parametrize("name", ["config.json", "chat_template.jinja", "adapter", "adapter/tokenizer.json"])
def test_a_users_file_in_the_way_of_the_result_is_refused(tiny, shardwise, reference, tmp_path, name):
    output = shutil.copytree(reference, tmp_path / "tuned")
    (output / name).parent.mkdir(exist_ok=True)
    (output / name).write_text("mine")
    before = contents(output)
    for flag in ("--resume", "--overwrite"):
        assert f"did not write '{name}'" in shardwise(*tiny.arguments(output, *FLAGS, flag, "--merge")).status
    assert contents(output) == before


def test_a_merged_model_loses_nothing_unless_asked_to(tiny, shardwise, reference, tmp_path, monkeypatch):
    def logits(model):
        return model(np.arange(48)[None]).logits.numpy()

    def adapted(adapter):
        return models.load_lora(models.from_pretrained(tiny.model), adapter)

    def saved(name):
        return json.loads((output / name).read_text())

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    output, expected = shutil.copytree(reference, tmp_path / "tuned"), logits(adapted(reference))
    arguments = tiny.arguments("~/tuned", *FLAGS, "--resume")
    assert "round" not in shardwise(*arguments, "--merge").out and saved("config.json")["dtype"] == "float32"
    for model in (models.from_pretrained(output), adapted(output / "adapter"), models.merge_lora(adapted(reference))):
        np.testing.assert_allclose(logits(model), expected, atol=1e-4)
    assert saved("generation_config.json")["eos_token_id"] == [EOS, END]

    assert "rounding to bfloat16" in shardwise(*arguments, "--merge", "--dtype", "bfloat16").out
    rounded = logits(models.from_pretrained(output))
    assert saved("config.json")["dtype"] == "bfloat16" and np.abs(rounded - expected).max() > 1e-3
    np.testing.assert_allclose(logits(models.merge_lora(adapted(reference), dtype="bfloat16")), rounded, atol=1e-4)

    (output / "adapter/notes.txt").write_text("mine")
    assert shardwise(*arguments).status == 0 and [*(output / "adapter").iterdir()] == [output / "adapter/notes.txt"]


def test_a_models_checksum_covers_its_config_and_shards_of_any_name(tiny, tmp_path):
    model = shutil.copytree(tiny.model, tmp_path / "model")
    shard = (model / "model.safetensors").rename(model / "part.safetensors")
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard.name}}))
    settings = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(settings | {"transformers_version": "9"}))
    checksums = [finetune._checksum(model)]
    (model / "config.json").write_text(json.dumps(settings | {"rope_theta": 5}))
    checksums.append(finetune._checksum(model))
    shard.write_bytes(shard.read_bytes()[::-1])
    assert len({*checksums, finetune._checksum(model)}) == 3 and checksums[0] == finetune._checksum(tiny.model)


def test_a_signal_cuts_a_validation_short(
    tiny, shardwise, reference, assert_same_losses, logged, tmp_path, monkeypatch
):
    arguments, validate = tiny.arguments(tmp_path, *FLAGS, "--resume"), Trainer.validate
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "validate", lambda *given: signal.raise_signal(signal.SIGTERM) or validate(*given))
        assert "stopped before it took a step" in shardwise(*arguments).out and not len(logged(tmp_path, "val_loss"))
    signal_at_step(monkeypatch, 8, signal.SIGTERM)
    assert "saved after step 8" in shardwise(*arguments).out and logged(tmp_path, "val_loss")[-1, 0] < 8
    for _ in range(2):
        assert shardwise(*arguments).status == 0
        assert_same_losses(tmp_path, reference)


def test_nothing_is_written_if_a_line_is_bad_or_memory_is_short(tiny, shardwise, tmp_path):
    output, bad = tmp_path / "tuned", write_jsonl(tmp_path / "bad.jsonl", [{"text": "a"}, {"txt": "b"}])
    message = shardwise(*tiny.arguments(output, "--data", bad)).status
    assert message.startswith(f"shardwise finetune: error: '{bad}', line 2: ")
    message = shardwise(*tiny.arguments(output, "--full", "--memory", 0.01)).status
    assert re.search(r"needs about .* of the 10\.2 MiB available .* leave out --full", message)
    assert not output.exists()


@pytest.mark.slow
def test_a_step_is_divided_further_until_it_fits(tiny, shardwise, tmp_path):
    def plan(*flags):
        err = shardwise(*tiny.arguments(tmp_path, "--overwrite", "--steps", 1, "--batch-size", 20, *flags)).err
        return re.search(r"memory: about ([\d.]+) MiB .* with (\d+) row", err).groups()

    need, rows = plan()
    assert int(rows) > 1 and plan("--memory", (float(need) - 0.2) / 1024)[1] == "1"


@pytest.mark.slow
def test_the_estimate_of_memory_is_near_the_real_peak(tiny, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4}
    settings = json.loads((tiny.model / "config.json").read_text()) | sizes
    models.from_config(settings, dtype="bfloat16").save_pretrained(write_tokenizer(tmp_path / "model"))
    script = "from shardwise._cli.main import main; main(); print(open('/proc/self/status').read())"
    arguments = ["finetune", tmp_path / "model", *tiny.arguments(tmp_path / "tuned", "--full", "--steps", 2)[2:]]
    result = succeeds("-c", script, *arguments)
    amount, unit = re.search(r"memory: about ([\d.]+) (.)iB", result.stderr).groups()
    estimate, peak = float(amount) * {"M": 2**10, "G": 2**20}[unit], int(re.search(r"VmHWM:\s*(\d+)", result.stdout)[1])
    assert 0.9 * peak < estimate < 1.7 * peak


def test_free_memory_is_within_the_limit_of_any_enclosing_cgroup(tmp_path):
    files = {"proc/meminfo": "MemTotal: 90 kB\nMemAvailable: 80 kB\n", "proc/self/cgroup": "0::/job/step\n"}
    for group, limit in [("job", 5000), ("job/step", "max")]:
        own = {"max": limit, "current": 3000, "stat": "anon 2500\nactive_file 200\ninactive_file 300\n"}
        files |= {f"sys/fs/cgroup/{group}/memory.{name}": text for name, text in own.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert free_memory(tmp_path) == 2500
    (tmp_path / "proc/self/cgroup").write_text("0::/\n")
    assert free_memory(tmp_path) == 80 * 1024


def test_the_tuned_model_answers_as_taught_and_so_does_its_merged_form(tiny, shardwise, taught, logged, tmp_path):
    question = ("--prompt", "moon two", "--max-new-tokens", 20)
    assert (
        shardwise("generate", taught, *question).out == "月 ship\n" != shardwise("generate", tiny.model, *question).out
    )
    merged = shutil.copytree(taught, tmp_path / "merged")
    assert "wrote the model" in shardwise(*tiny.arguments(merged, *TAUGHT, "--resume", "--merge")).out
    assert (logged(merged) == logged(taught)).all() and not (merged / "adapter_config.json").exists()
    assert shardwise("generate", merged, *question).out == "月 ship\n"


def test_what_generate_gives_the_model(tiny, shardwise):
    model, tokenizer = models.from_pretrained(tiny.model), models.load_tokenizer(tiny.model)
    answers = set()
    for flags, text in [
        (["--raw"], "<s>red"),
        ([], "<s><user>red<end>\n<assistant>"),
        (["--system", "cat"], "<s><system>cat<end>\n<user>red<end>\n<assistant>"),
    ]:
        prompt = tokenizer.encode(text, add_special_tokens=False)
        ids = model.generate([prompt], max_new_tokens=9)[0, len(prompt) :]
        result = shardwise("generate", tiny.model, "--prompt", "red", "--max-new-tokens", 9, *flags)
        assert re.findall(r"\w", result.out) == re.findall(r"\w", tokenizer.decode(ids, skip_special_tokens=True))
        assert "stopped after 9 tokens; raise --max-new-tokens" in result.err
        answers.add(result.out)
    drawn = [shardwise("generate", tiny.model, "--prompt", "red", "--temperature", 1, "--seed", s) for s in (1, 1, 2)]
    assert len(answers) == 3 and drawn[0].out == drawn[1].out != drawn[2].out


def test_mistakes_get_one_line(tiny, shardwise, reference, tmp_path):
    moved = shutil.copytree(reference, tmp_path / "moved")
    settings = json.loads((moved / "adapter_config.json").read_text()) | {"base_model_name_or_path": "/no/such/folder"}
    (moved / "adapter_config.json").write_text(json.dumps(settings))
    new = tiny.arguments(tmp_path / "new")
    for arguments, message in [
        (["generate", moved, "--prompt", "a"], "base model is missing"),
        (["generate", tmp_path / "none", "--prompt", "a"], "there is no folder"),
        (["generate", tiny.model, "--prompt", " "], "--prompt is empty"),
        (["generate", tiny.model, "--prompt", "0" * 50], "leaves no room"),
        (["generate", tiny.model, "--prompt", "a", "--top-k", 5], "need a --temperature"),
        (["finetune", reference, *new[2:]], "is an adapter"),
        ([*new, "--data", tmp_path / "none.txt"], "cannot read"),
        ([*new, "--max-length", 49], "from 2 to this model's 48"),
        ([*new, "--validation", 10], "must be below 1"),
        ([*new, "--lora-targets", "nothing"], "nothing"),
        ([*new, "--full", "--lora-rank", 4], "trains no adapter"),
        ([*new, "--dtype", "bfloat16"], "add --merge or --full"),
        ([*new, "--mesh", "dp=2"], "do not fit the job's 1 rank"),
        ([*new, "-n", 2, "--launcher", "no-such-launcher"], "there is no 'no-such-launcher'"),
    ]:
        result = shardwise(*arguments)
        assert message in (result.err.splitlines()[-1] if result.status == 2 else result.status)
    assert not (tmp_path / "new").exists()


def test_the_manuals_lines_and_flags_and_the_bundled_data_are_real(tiny, shardwise, tmp_path):
    page = (ROOT / "docs/finetuning.md").read_text()
    (tmp_path / "a.jsonl").write_text(re.search(r"(?s)```json\n(.*?)```", page)[1])
    files = [tmp_path / "a.jsonl", ROOT / "examples/data/pirate.jsonl"]
    assert len(read_examples(files, models.load_tokenizer(tiny.model), VOCABULARY)) == 4 + 60
    helps = shardwise("finetune", "--help").out + shardwise("generate", "--help").out
    assert {*re.findall(r"--[a-z][a-z-]+", page)} <= {*re.findall(r"--[a-z][a-z-]+", helps)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "what", "how"),
    [
        (3, ["--full"], ["--micro-batch", 1]),
        (4, ["--full"], ["--mesh", "ep=2,tp=2", "--zero", 2]),
        (2, ["--lora-targets", "v_proj", "input_linear", "output_linear", "--merge"], ["--zero", 3, "--recompute"]),
    ],
)
def test_any_layout_gives_the_same_losses(tiny, shardwise, assert_same_losses, tmp_path, ranks, what, how):
    assert shardwise(*tiny.arguments(tmp_path / "alone", *FLAGS, *what)).status == 0
    succeeds("-m", "shardwise", *tiny.arguments(tmp_path / "split", *FLAGS, *what, *how), ranks=ranks, warm=True)
    assert_same_losses(tmp_path / "split", tmp_path / "alone")
    if "--merge" in what:
        ours, expected = (models.from_pretrained(tmp_path / name).state_dict() for name in ("split", "alone"))
        for name, weight in expected.items():
            np.testing.assert_allclose(ours[name].numpy().astype(float), weight.numpy().astype(float), atol=1e-3)


@pytest.mark.slow
def test_three_ranks_give_one_answer(taught):
    assert succeeds("-m", "shardwise", "generate", taught, "--prompt", "moon two", "-n", 3).stdout == "月 ship\n"


@pytest.mark.slow
def test_a_mistake_on_several_ranks_is_told_once(tiny, tmp_path):
    for flags, message in [(["--memory", 0.3], "--zero 3"), (["-n", 2], "leave -n out")]:
        result = run_python("-m", "shardwise", *tiny.arguments(tmp_path, *flags), ranks=3, warm=True)
        assert result.returncode and result.stderr.count(message) == 1 and "Traceback" not in result.stderr


@pytest.mark.slow
def test_the_ranks_that_it_starts_save_on_a_signal(tiny, shardwise, logged, mpi, tmp_path):
    number = {"mpich": signal.SIGINT, "openmpi": signal.SIGTERM}[mpi.name]
    arguments, log = tiny.arguments(tmp_path, "--steps", 10**6, "--save-every", 10**6), tmp_path / "log.jsonl"
    with started("-m", "shardwise", *arguments, "-n", 2, "--launcher", mpi.mpiexec) as process:
        while process.poll() is None and not (log.exists() and "grad_norm" in log.read_text()):
            time.sleep(0.05)
        process.send_signal(number)
        out, err = process.communicate(timeout=120)
    steps = len(logged(tmp_path))
    assert process.returncode == 0 and f"stopped and saved after step {steps};" in out, out + err
    assert shardwise(*arguments, "--steps", steps + 1, "--resume").status == 0
    assert [*logged(tmp_path)[:, 0]] == [*range(1, steps + 2)]


@pytest.mark.slow
def test_the_ranks_that_it_starts_end_with_it(tiny, tmp_path):
    with started("-m", "shardwise", *tiny.arguments(tmp_path, "--steps", 10**6), "-n", 2) as process:
        while process.poll() is None and not (tmp_path / "log.jsonl").exists():
            time.sleep(0.05)
        process.kill()
        process.communicate(timeout=60)  # which returns once all that share its output have ended
    with Output(tmp_path) as output:
        deadline = time.monotonic() + 60
        while True:
            try:
                output._lock()
                break
            except ValueError:
                assert time.monotonic() < deadline, "rank 0 still holds the folder"
                time.sleep(0.1)


@pytest.mark.slow
def test_pytorch_trains_to_the_same_losses(tiny, shardwise, logged, transformers, tmp_path):
    """It takes each example alone, so packing and accumulation are checked too."""
    import torch

    torch.set_num_threads(1)
    assert shardwise(*tiny.arguments(tmp_path, *FLAGS, "--full", "--micro-batch", 2)).status == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.model, dtype=torch.float32)
    optimizer, batches = (
        torch.optim.AdamW(model.parameters(), weight_decay=0),
        Batches(pack(split(tiny)[0], 48, 0), 5, 0),
    )
    for (step, lr), (_, expected) in zip(logged(tmp_path, "lr"), logged(tmp_path), strict=True):
        terms = []
        for ids, labels, positions, filled in zip(*batches.of_step(int(step)), strict=True):
            for own in np.split(np.arange(filled), np.flatnonzero(positions[:filled] == 0)[1:]):
                logits, targets = model(torch.tensor(ids[own])[None].long()).logits[0], torch.tensor(labels[own]).long()
                terms.append(
                    torch.nn.functional.cross_entropy(logits[:-1], targets[1:], reduction="none")[targets[1:] >= 0]
                )
        loss = torch.cat(terms).mean()
        assert loss.item() == pytest.approx(expected, rel=2e-4)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(tuned.state_dict(), model.state_dict(), rtol=0, atol=2e-3)


@pytest.mark.slow
def test_peft_and_transformers_answer_as_taught(tiny, shardwise, taught, transformers, tmp_path):
    import torch
    from peft import PeftModel

    merged = shutil.copytree(taught, tmp_path / "merged")
    assert shardwise(*tiny.arguments(merged, *TAUGHT, "--resume", "--merge")).status == 0
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny.model, dtype=torch.float32)
    whole = transformers.AutoModelForCausalLM.from_pretrained(merged)
    assert {weight.dtype for weight in whole.parameters()} == {torch.float32}
    assert whole.generation_config.eos_token_id == [EOS, END]
    for folder, model in [(taught, PeftModel.from_pretrained(base, taught)), (merged, whole)]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        prompt = tokenizer.apply_chat_template(chat("moon two"), add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=20, eos_token_id=END)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(ids) == "月 ship<end>"
