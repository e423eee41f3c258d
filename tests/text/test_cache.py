import os

import peft
import pytest
import torch
from safetensors.torch import save_file

from limpet.text import generation, kinds
from limpet.text.cache import FolderCache
from limpet.text.kinds import own_kinds
from limpet.weights.base_model import adapters_off
from limpet.weights.digest import model_digest
from tests.text import tiny


@pytest.fixture
def written(monkeypatch, tmp_path):
    """Gives the texts of `own_kinds`, and whether the model had to write."""
    monkeypatch.setenv("LIMPET_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(kinds, "SIZES", dict.fromkeys(kinds.SIZES, (4, 0.1)))
    calls, draw = [], generation._draw
    monkeypatch.setattr(generation, "_draw", lambda *given: calls.append(1) or draw(*given))

    def run(model, tokenizer=None, **options):
        calls.clear()
        own = own_kinds(model, tokenizer or tiny.tokenizer(), **options)
        return [tiny.texts(kind.held_out + kind.examples) for kind in own.values()], bool(calls)

    return run


def lora(**settings):
    return peft.get_peft_model(
        tiny.model(), peft.LoraConfig(target_modules=["q_proj", "up_proj"], **settings)
    )


def test_a_warm_cache_gives_the_same_texts_and_is_never_stale(written):
    texts, wrote = written(tiny.model())
    assert wrote
    assert written(lora(r=3), steps=40, tokens=50) == (texts, False)
    assert written(lora(init_lora_weights=False), reference="base") == (texts, False)
    changed, hooked = tiny.model(), tiny.model()
    changed.model.embed_tokens.weight.data[9, 0] += 1e-3
    hooked.lm_head.register_forward_hook(lambda _, __, logits: 2 * logits)
    for model in (changed, hooked, tiny.model().bfloat16(), tiny.model(max_position_embeddings=20)):
        assert written(model)[1]
    assert written(tiny.model(), seed=1)[1]
    assert written(tiny.model(), tiny.tokenizer(words=[*tiny.WORDS[:14], "j", "i"]))[1]


def test_nothing_made_from_the_users_data_is_stored(written, tmp_path):
    chat = tiny.tokenizer(tiny.TEMPLATE)
    own = own_kinds(lora(init_lora_weights=False), chat, {"asked": [{"prompt": "a"}]})
    assert not (tmp_path / "cache").exists()
    assert not any(kind.cache for kind in own.values())
    (tmp_path / "training_args.bin").touch()
    assert not own_kinds(tiny.model(name_or_path=tmp_path), tiny.tokenizer())["documents"].cache
    own = own_kinds(tiny.model(), chat, tools=tiny.TOOLS)
    assert [name for name, kind in own.items() if kind.cache] == ["documents"]
    assert len(list(tmp_path.rglob("*.safetensors"))) == 1
    assert all(text.startswith("[tools] [j]") for text in tiny.texts(own["answers"].examples))


@pytest.fixture
def download(written, tmp_path, monkeypatch):
    """The folder of "some/base" in the Hub's cache, with limpet's own at its default."""
    monkeypatch.delenv("LIMPET_CACHE_DIR")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path / "cache")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", tmp_path)
    tiny.model().save_pretrained(folder := tmp_path / "models--some--base/snapshots/0123")
    return folder


def is_cached(model, name="some/base"):
    model.name_or_path = str(name)
    return bool(own_kinds(model, tiny.tokenizer())["documents"].cache)


def merged():
    return lora(init_lora_weights=False).merge_and_unload()


def test_by_default_only_the_weights_of_a_download_are_cached(download, tmp_path):
    tiny.model().save_pretrained(local := tmp_path / "snapshots/step-100")
    assert not is_cached(tiny.model(), local)
    assert not is_cached(merged())
    assert not (tmp_path / "cache").exists()
    assert is_cached(tiny.model().bfloat16())
    assert is_cached(lora().get_base_model())
    assert is_cached(tiny.model(), download)


def test_weights_that_loading_renames_are_compared_too(download, monkeypatch):
    weights = tiny.model().state_dict()
    renamed = {name.replace("layers", "blocks"): each.clone() for name, each in weights.items()}
    save_file(renamed, download / "model.safetensors")
    assert not is_cached(merged())
    assert is_cached(tiny.model())
    monkeypatch.setenv("LIMPET_CACHE_DIR", str(download / "named"))
    assert not is_cached(merged())


def test_weights_that_loading_converts_are_cached_only_in_a_named_folder(download, monkeypatch):
    weights = tiny.model().state_dict()
    converted = {n: (w[None] if "proj" in n else w).clone() for n, w in weights.items()}
    save_file(converted, download / "model.safetensors")
    assert not is_cached(merged())
    monkeypatch.setenv("LIMPET_CACHE_DIR", str(download / "named"))
    assert is_cached(tiny.model())


def test_a_damaged_revision_of_the_download_stops_no_run(download):
    (other := download.with_name("4567")).mkdir()
    (other / "model-1.safetensors").symlink_to("a deleted blob")
    (other / "model-2.safetensors").write_text("cut short")
    assert is_cached(tiny.model())


def test_a_folder_that_cannot_be_written_stops_no_run(written, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert written(tiny.model()) == written(tiny.model())


@pytest.mark.parametrize("damage", [lambda b: b[:-1] + b"?", lambda b: b[:20], lambda _: b""])
def test_a_damaged_entry_is_a_miss(tmp_path, damage):
    cache = FolderCache(tmp_path)
    cache.put("key", {"values": torch.arange(4.0).bfloat16(), "name": "text"})
    assert cache.get("key")["values"].tolist() == [0, 1, 2, 3]
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.get("key") is None


def test_the_least_recently_used_entry_goes_first(tmp_path):
    cache, state = FolderCache(tmp_path, most_bytes=10_000), {"values": torch.zeros(1000)}
    for key in "ab":
        cache.put(key, state)
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    cache.get("a")
    cache.put("c", state)
    cache.put("too large", {"values": torch.zeros(3000)})
    assert [key for key in ("a", "b", "c", "too large") if cache.get(key)] == ["a", "c"]


def test_a_digest_sees_adapters_only_where_they_act():
    base, tuned = model_digest(tiny.model()), lora(init_lora_weights=False)
    assert model_digest(lora(r=2, modules_to_save=["lm_head"])) == base
    with adapters_off(tuned):
        assert model_digest(tuned) == base
    head = lora(modules_to_save=["lm_head"])
    head.lm_head.modules_to_save["default"].weight.data += 1
    others = [tuned, head, lora(init_lora_weights=False, lora_alpha=1), lora(use_dora=True)]
    assert len({base, *map(model_digest, others)}) == 5
