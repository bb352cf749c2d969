"""The forward pass, placements, generation, adapters and saving, against other ways to the same result."""

import errno
import json
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import reference
from support.helpers import WORLD, assert_close, on_rank_0
from support.tiny_configs import tiny_config

import shardwise as sw
from shardwise import Replicate, Shard, models, optim
from shardwise.models import _saving

IDS = np.random.default_rng(0).integers(4, 97, (2, 12))


def logits_of(model, ids=IDS, **batch):
    with sw.no_grad():
        return model(ids, **batch).logits.numpy()


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def randomized(model):
    for parameter in trainable(model):
        parameter.assign(0.2 * sw.randn(parameter.shape))
    return model


def test_the_default_placements_follow_the_axes_names():
    def placements(name, overrides=None, **axes):
        model = models.from_config(tiny_config("qwen2_moe"), mesh=sw.init_mesh(**axes), placements=overrides)
        return model.state_dict()[name].placements

    experts = "layers.0.mlp.experts.down_weight"
    assert placements(experts, dp=-1) == placements(experts, tp=-1) == [Shard(0)]
    assert placements(experts, dp=-1, ep=1, tp=1) == [Replicate(), Shard(0), Shard(1)]
    assert placements(experts, {"*.down_weight": [Shard(2)]}, dp=-1) == [Shard(2)]
    for name, dim in {
        "embed_tokens": 0,
        "lm_head": 1,
        "layers.0.self_attn.k_proj": 1,
        "layers.1.mlp.down_proj": 0,
    }.items():
        assert placements(f"{name}.weight", dp=1, tp=-1) == [Replicate(), Shard(dim)]
    assert placements("layers.0.mlp.gate.weight", tp=-1) == [Replicate()]


@pytest.mark.slow
@pytest.mark.ranks
def test_lora_training_is_that_of_one_process_and_survives_saving_and_merging(tiny, shared_folder):
    tiny(dtype="bfloat16").save_pretrained(base := shared_folder / "base")

    def train(mesh):
        sw.manual_seed(1)
        model = models.add_lora(models.from_pretrained(base, mesh=mesh), 2, targets=["q_proj", "o_proj", "experts"])
        optimizer, losses = optim.SGD(trainable(model), lr=0.1), []
        if mesh is not None:
            model.recompute = True
            sw.shard_optimizer(optimizer, sw.ShardingStage3("dp"), model=model)
        for _ in range(3):
            (loss := model(IDS, labels=IDS).loss).backward()
            assert all((p.grad is not None) == ("lora" in n or "adapter" in n) for n, p in model.named_parameters())
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return model, losses

    (alone, expected), (model, losses) = train(None), train(sw.init_mesh(dp=-1, tp=2 if WORLD == 4 else 1))
    assert {p.dtype.name for p in trainable(model)} == {"float32"} and losses[-1] < losses[0] - 0.01
    assert_close(losses, expected, 1e-5)
    models.save_lora(model, shared_folder / "adapter")
    opened = models.load_lora(models.from_pretrained(base, dtype="float32"), shared_folder / "adapter")
    assert_close(logits_of(models.merge_lora(opened)), logits_of(alone), 1e-4)
    assert len(trainable(opened)) == len(opened.state_dict()) == len(tiny().state_dict())
    models.merge_lora(model).save_pretrained(shared_folder / "merged")
    for name, weight in models.from_pretrained(shared_folder / "merged").named_parameters():
        is_adapted = any(target in name for target in ("q_proj", "o_proj", "experts"))
        assert weight.dtype.name == ("float32" if is_adapted else "bfloat16")
        np.testing.assert_allclose(weight.numpy().astype(float), opened.state_dict()[name].numpy(), atol=1e-6)


def test_packed_and_padded_documents_give_what_they_give_alone(tiny):
    model = tiny()
    first, second = logits_of(model, IDS[:1, :5]), logits_of(model, IDS[:1, 5:10])
    positions, mask = [0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 0, 0], [[1] * 10 + [0] * 2]
    packed = logits_of(model, IDS[:1], position_ids=positions, attention_mask=mask)
    assert_close(packed[:, :10], np.concatenate([first, second], 1), 1e-5)
    loss = model(IDS[:1, :10], labels=IDS[:1, :10], attention_mask=[[0] * 5 + [1] * 5]).loss
    assert_close(loss, -np.log(reference.softmax(second[0]))[np.arange(4), IDS[0, 6:10]].mean(), 1e-5)


def test_logits_beside_a_loss_are_never_those_of_other_weights(tiny):
    model = tiny()
    output = model(IDS, labels=IDS)
    model.embed_tokens.weight.assign(0)
    with pytest.raises(RuntimeError, match="read them before step"):
        _ = output.logits


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model(IDS[0]), r"ids must be \[batch, seq\]"),
        (lambda model: model(IDS * 1.0), "ids must be integers"),
        (lambda model: model(IDS, labels=IDS[:, 1:]), "labels must be shaped like ids"),
        (lambda model: model(np.tile(IDS, 11)), "132 tokens exceed the model's 128 positions"),
        (lambda model: model.generate(IDS, max_new_tokens=118), "129 tokens exceed"),
        (lambda model: model.stream(IDS, max_new_tokens=1, attention_mask=np.tri(2, 12)), "pad on the left"),
        (lambda model: model.generate(IDS, max_new_tokens=-1), "max_new_tokens"),
        (lambda model: model.generate(IDS, max_new_tokens=1, temperature=-1), "temperature"),
        (lambda model: model.generate(IDS, max_new_tokens=1, top_k=0), "top_k"),
        (lambda model: model.generate(IDS, max_new_tokens=1, top_p=0), "top_p"),
        (lambda model: model.generate(IDS, max_new_tokens=1, eos_token_id="</s>"), "eos_token_id"),
        (lambda model: models.add_lora(model, targets=["c_attn", "q_proj"]), "named 'q_proj'; the names are c_attn"),
        (lambda model: models.add_lora(model, rank=0), "rank must be"),
        (lambda model: models.add_lora(models.add_lora(model)), "has an adapter already"),
        (lambda model: models.merge_lora(model), "has no adapter"),
        (lambda model: models.add_lora(model).save_pretrained("unused"), "call merge_lora first"),
        (lambda model: (delattr(model, "norm"), model.save_pretrained("unused")), "no longer fit the config: norm"),
    ],
)
def test_bad_arguments_are_named(tiny, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(tiny("gpt2"))


def test_generation_equals_whole_passes_whatever_the_padding_and_the_mode(tiny):
    model, rows = tiny(attention_dropout=0.5), [IDS[0, :4].tolist(), IDS[1, 2:4].tolist()]
    found = model.train().generate(
        IDS[:, :4], attention_mask=[[1] * 4, [0, 0, 1, 1]], max_new_tokens=8, eos_token_id=None
    )
    assert all(module.training for module in model.modules())
    for row, tokens in zip(rows, found, strict=True):
        whole = [row + tokens[4:].tolist()]
        assert logits_of(model.eval(), whole)[0, len(row) - 1 : -1].argmax(-1).tolist() == tokens[4:].tolist()


def test_rows_end_one_by_one_and_a_stream_yields_the_same(tiny):
    model = tiny()
    options = {"max_new_tokens": 8, "temperature": 50}
    free = model.generate(IDS, **options, eos_token_id=None, generator=sw.Generator(1))[:, 12:]
    assert len(set(free.ravel())) > 10
    steps = model.stream(IDS, **options, eos_token_id=[free[0, 1], free[1, 3]], generator=sw.Generator(1))
    assert np.column_stack([*steps]).tolist() == [[*free[0, :2], 3, 3], [*free[1, :4]]]
    assert sw.is_grad_enabled() and model.generate(IDS, max_new_tokens=0).tolist() == IDS.tolist()


@pytest.mark.parametrize(("top_k", "top_p", "kept"), [(None, None, 97), (5, None, 5), (5, 0.7, None), (None, 1e-9, 1)])
def test_draws_follow_the_truncated_softmax(tiny, top_k, top_p, kept):
    model, count = tiny(), 3000
    weights = reference.softmax(logits_of(model, IDS[:1, :1])[0, 0].astype(float) / 1.5)
    order = np.argsort(-weights)[:top_k]
    kept = kept or int(np.searchsorted(weights[order].cumsum() / weights[order].sum(), top_p)) + 1
    expected = np.zeros(97)
    expected[order[:kept]] = weights[order[:kept]] / weights[order[:kept]].sum()
    ids = model.generate(IDS[:1, :1].repeat(count, 0), max_new_tokens=1, temperature=1.5, top_k=top_k, top_p=top_p)
    found = np.bincount(ids[:, 1], minlength=97) / count
    assert (np.abs(found - expected) <= 5 * np.sqrt(expected * (1 - expected) / count)).all()


@pytest.mark.slow
@pytest.mark.ranks
def test_sampling_is_the_same_on_any_layout(tiny):
    def sampled(mesh):
        sw.manual_seed(3)
        return tiny(mesh=mesh).generate(IDS, max_new_tokens=4, temperature=5, top_k=40, top_p=0.9).tolist()

    assert sampled(None) == sampled(sw.init_mesh(tp=-1))


def test_damaged_weights_make_no_text(tiny):
    (model := tiny()).norm.weight.assign(np.nan)
    with pytest.raises(FloatingPointError, match="not finite"):
        model.generate(IDS, max_new_tokens=1)


def test_a_new_adapter_changes_nothing_and_wraps_attention_alone(tiny):
    model = tiny()
    before, names = logits_of(model), set(model.state_dict())
    np.testing.assert_array_equal(logits_of(models.add_lora(model, dropout=0.5)), before)
    added = {f"layers.{n}.self_attn.{m}_proj.lora.{x}" for n in "01" for m in "qkvo" for x in "AB"}
    assert set(model.state_dict()) == names | added and len(trainable(model)) == len(added)
    assert (logits_of(randomized(model).train()) != logits_of(model.eval())).any()


def test_targets_that_peft_could_not_open_are_refused(tiny):
    with pytest.raises(ValueError, match="w1 and w3 share one adapter"):
        models.add_lora(tiny("mixtral"), targets=["w1"])
    with pytest.raises(ValueError, match="no dropout"):
        models.add_lora(tiny("mixtral"), targets="experts", dropout=0.1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"bias": "all"}, "bias='all'"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"loftq_config": {"loftq_bits": 4}}, "loftq_config"),
        ({"r": 4}, r"q_proj\.lora_A\.weight is F32 \(16, 48\)"),
        ({}, r"fit no matrix of the model's layers: base_model\.model\.model\.layers\.1"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_by_name_and_changes_nothing(tiny, tmp_path, changes, message):
    models.save_lora(models.add_lora(tiny()), tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        models.load_lora(model := tiny(num_hidden_layers=1), tmp_path)
    assert all(parameter.requires_grad and "lora" not in name for name, parameter in model.named_parameters())


def test_an_older_adapter_with_a_pair_for_each_expert(tiny, tmp_path):
    (model := tiny("mixtral")).save_pretrained(tmp_path / "base")
    weights, pairs, rng = load_file(tmp_path / "base/model.safetensors"), {}, np.random.default_rng(0)
    for name in [name for name in weights if ".experts." in name]:
        n_out, n_in = weights[name].shape
        a, b = (rng.normal(0, 0.2, shape).astype(np.float32) for shape in [(2, n_in), (n_out, 2)])
        weights[name] = weights[name] + 3 * b @ a
        pairs |= {f"base_model.model.{name[:-7]}.lora_{x}.weight": array for x, array in [("A", a), ("B", b)]}
    save_file(pairs, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 6}')
    models.merge_lora(models.load_lora(model, tmp_path)).save_pretrained(tmp_path / "merged")
    for name, merged in load_file(tmp_path / "merged/model.safetensors").items():
        assert_close(merged, weights[name], 1e-6)


def test_saving_over_a_model_leaves_a_whole_one_at_every_moment(tiny, tmp_path, monkeypatch):
    def values(model):
        return [weight.numpy().tobytes() for weight in model.parameters()]

    def checked(change):
        def wrapper(*arguments, **options):
            change(*arguments, **options)
            seen.append(values(models.from_pretrained(tmp_path)))

        return wrapper

    (tmp_path / "notes.txt").write_text("mine")
    (old := tiny()).save_pretrained(tmp_path)
    for limit in (130_000, 130_000, 10**9):
        new, seen = tiny(), []
        with monkeypatch.context() as patch:
            for name in ("replace", "unlink"):
                patch.setattr(Path, name, checked(getattr(Path, name)))
            new.save_pretrained(tmp_path, max_shard_bytes=limit)
        assert all(found in (values(old), values(new)) for found in seen) and seen[-1] == values(new)
        assert len(list(tmp_path.glob("*.safetensors"))) == (2 if limit < 10**9 else 1)
        old = new
    assert sorted(os.listdir(tmp_path)) == ["config.json", "model.safetensors", "notes.txt"]


@pytest.mark.ranks
def test_a_full_disk_is_an_error_on_every_rank_and_loses_nothing(tiny, shared_folder, monkeypatch):
    def fills_up(path, parts):
        next(parts), next(parts)
        raise OSError(errno.ENOSPC, "No space left on device")

    (model := tiny(mesh=sw.init_mesh(tp=-1))).save_pretrained(shared_folder)
    before = {path.name: path.read_bytes() for path in shared_folder.glob("[!.]*")}
    on_rank_0(lambda: None)
    monkeypatch.setattr(_saving, "write_durably", fills_up)
    with pytest.raises(OSError, match=f"{'on rank 0, ' * (WORLD > 1)}No space"):
        randomized(model).save_pretrained(shared_folder)
    on_rank_0(lambda: None)
    assert {path.name: path.read_bytes() for path in shared_folder.iterdir()} == before


def test_the_tokenizer_goes_along_and_an_adapter_s_folder_is_refused(tiny, tmp_path):
    for name, files in {"source": ["tokenizer.json", "README.md"], "target": ["chat_template.jinja"]}.items():
        tiny().save_pretrained(tmp_path / name)
        for file in files:
            (tmp_path / name / file).write_text(name)
    model = models.from_pretrained(tmp_path / "source", dtype="float16")
    model.save_pretrained(tmp_path / "target")
    assert sorted(os.listdir(tmp_path / "target")) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert json.loads((tmp_path / "target/config.json").read_text())["dtype"] == "float16"
    models.save_lora(models.add_lora(model), tmp_path / "adapter")
    with pytest.raises(ValueError, match="transformers would apply"):
        models.merge_lora(model).save_pretrained(tmp_path / "adapter")


def test_an_axis_of_one_rank_does_not_split_a_batch():
    """A split batch would keep a mixture of experts from its decoding kernel."""
    model = models.from_config(tiny_config("granitemoe"), mesh=sw.init_mesh(ep=1, tp=-1))
    assert model(np.ones((1, 3), int)).logits.placements[0] == sw.Replicate()
