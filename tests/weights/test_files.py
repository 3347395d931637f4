"""Checkpoints on disk: good ones, bad ones, and saving."""

import json
import os
import pickle
import stat
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from safetensors.numpy import load_file, save_file

import jreshape as jrs
from jreshape._weights import running
from tests.support import run_python

from .support import LINEAR, abstract, bits, random_tensors, refusal

WEIGHTS = jrs.WeightMap([("{k}.weight", "{k}", LINEAR), ("count", None)])
TENSORS = random_tensors({"a.weight": (3, 2), "b.weight": (2, 4)}) | {"count": np.array(3)}
LIKE = {"a": abstract(2, 3), "b": abstract(4, 2)}
MODEL = {"a": TENSORS["a.weight"].T, "b": TENSORS["b.weight"].T}
SHARDS = [f"model-0000{i}-of-00003.safetensors" for i in (1, 2, 3)]
INDEX = "model.safetensors.index.json"


@pytest.fixture
def file(tmp_path):
    save_file(TENSORS, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.fixture
def folder(tmp_path):
    for key, name in zip(TENSORS, SHARDS, strict=True):
        save_file({key: TENSORS[key]}, tmp_path / name)
    write_index(tmp_path)
    return tmp_path


def write_index(folder, **changes):
    weight_map = dict(zip(TENSORS, SHARDS, strict=True)) | changes
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


def loads(source):
    return bits(WEIGHTS.load(source, LIKE)) == bits(MODEL)


def test_a_file_or_its_folder_as_a_path_or_a_string(file, monkeypatch):
    monkeypatch.setenv("HOME", str(file.parent))
    for name in ("config.json", "pytorch_model.bin", "._model.safetensors"):
        (file.parent / name).write_text("{}")
    assert all(map(loads, [file, str(file), file.parent, "~/model.safetensors"]))


def test_shards_with_and_without_an_index(folder):
    save_file(TENSORS, folder / "consolidated.safetensors")
    assert loads(folder) and loads(folder / INDEX)
    (folder / "consolidated.safetensors").unlink()
    (folder / INDEX).unlink()
    assert loads(folder)


def test_hugging_faces_cache_of_links(folder):
    names, snapshot = os.listdir(folder), folder / "snapshots/abc"
    snapshot.mkdir(parents=True)
    for number, name in enumerate(names):
        (folder / name).rename(folder / f"blob{number}")
        (snapshot / name).symlink_to(f"../../blob{number}")
    assert loads(snapshot)


def test_an_npz_is_a_mapping(tmp_path):
    np.savez(path := tmp_path / "w.npz", **TENSORS)
    with np.load(path) as arrays:
        assert loads(arrays)
    assert "np.load(" in refusal(loads, path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:20], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:", "git lfs pull"),
    ],
)
def test_a_bad_file_is_named(file, spoil, message):
    file.write_bytes(spoil(file.read_bytes()))
    found = refusal(loads, file.parent)
    assert message in found and str(file) in found


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.pt"])
def test_a_pickle_is_not_read(tmp_path, name):
    (tmp_path / name).write_bytes(pickle.dumps(TENSORS))
    for source in (tmp_path, tmp_path / name):
        assert f"torch.load({str(tmp_path / name)!r}" in refusal(loads, source)


def test_what_is_missing_is_not_found(folder):
    (folder / "empty").mkdir()
    (folder / SHARDS[1]).unlink()
    for source, name in [(folder, SHARDS[1]), (folder / "empty", "empty"), (folder / "no", "no")]:
        with pytest.raises(FileNotFoundError, match=name):
            loads(source)
    (folder / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match=SHARDS[1]):
        loads(folder)


def test_a_key_in_two_shards(folder):
    save_file(TENSORS, folder / SHARDS[2])
    assert f"{SHARDS[2]}." in refusal(loads, folder) and " is in both " in refusal(loads, folder)


def test_a_bad_index(folder):
    for name in ("../x.safetensors", str(folder / SHARDS[2]), "a/../../x", "..\\x"):
        write_index(folder, count=name)
        assert f"{INDEX} points outside its folder" in refusal(loads, folder)
    write_index(folder, extra=SHARDS[0])
    assert "says that extra is in" in refusal(loads, folder)
    for text in ("{", "[]", "{}", '{"weight_map": {"a": 1}}'):
        (folder / INDEX).write_text(text)
        assert f"{INDEX} is not JSON" in refusal(loads, folder)


def test_a_whole_file_beside_an_index_is_ambiguous(folder, file):
    assert "two checkpoints" in refusal(loads, folder)


def test_a_dtype_that_safetensors_cannot_read_into_numpy(file):
    save_file(TENSORS | {"a.weight": np.ones((3, 2), jnp.float8_e4m3fn)}, file)
    assert "a.weight: safetensors cannot read" in refusal(loads, file)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int8", "uint32", "complex64"])
@pytest.mark.parametrize("shape", [(3, 5), (515, 520)])
def test_a_round_trip_keeps_every_bit(tmp_path, dtype, shape):
    size = np.prod(shape) * np.dtype(dtype).itemsize
    assert (size < running.LEAST_BYTES_FOR_THREAD) == (shape == (3, 5))
    noise = np.frombuffer(np.random.default_rng(0).bytes(size), dtype).reshape(shape)  # NaNs too
    save_file({"a.weight": noise}, source := tmp_path / "a.safetensors", {"format": "pt"})
    model = WEIGHTS.load(source, {"a": abstract(*shape[::-1], dtype=dtype)})
    assert bits(model) == bits({"a": noise.T})
    WEIGHTS.save(model, copy := tmp_path / "b.safetensors")
    assert copy.read_bytes() == source.read_bytes()


def test_a_model_does_not_change_with_its_file_and_may_be_saved_over_it(file):
    model = WEIGHTS.load(file, LIKE)
    WEIGHTS.save(jax.tree.map(lambda x: -x, model), str(file), like=file)
    negated = {key: -x if x.ndim else x for key, x in TENSORS.items()}
    assert bits(load_file(file)) == bits(negated)
    file.write_bytes(bytes(file.stat().st_size))
    assert bits(model) == bits(MODEL)


def test_a_save_does_not_destroy_tensors_that_were_never_loaded(file):
    before = file.read_bytes()
    assert "['count']. Pass like=" in refusal(WEIGHTS.save, MODEL, file)
    assert file.read_bytes() == before
    for old in (b"no checkpoint", safetensors.numpy.save({"other": np.ones(1)})):
        file.write_bytes(old)
        WEIGHTS.save(MODEL, file)
        assert sorted(load_file(file)) == ["a.weight", "b.weight"]


def test_the_metadata_of_like_is_saved(file):
    save_file(TENSORS, file, {"licence": "MIT"})
    WEIGHTS.save(MODEL, file, like=file)
    with safetensors.safe_open(file, "numpy") as saved:
        assert saved.metadata() == {"format": "pt", "licence": "MIT"}


def test_a_save_that_fails_leaves_the_old_file_and_no_other(file, monkeypatch):
    def fail(tensors, path, metadata):
        path.write_bytes(b"half")
        raise safetensors.SafetensorError("Error while serializing: I/O error: No space left")

    before = file.read_bytes()
    assert "cannot store" in refusal(
        WEIGHTS.save, {"a": np.ones((1, 1), complex)}, file.with_name("x")
    )
    monkeypatch.setattr(safetensors.numpy, "save_file", fail)
    with pytest.raises(OSError, match=r"model\.safetensors.*No space"):
        WEIGHTS.save(MODEL, file, like=file)
    assert (file.read_bytes(), os.listdir(file.parent)) == (before, [file.name])


def test_a_saved_file_has_the_usual_permissions_or_keeps_its_own(file):
    (usual := file.with_name("usual")).touch()
    WEIGHTS.save(MODEL, new := file.with_name("new.safetensors"))
    file.chmod(0o640)
    WEIGHTS.save(MODEL, file, like=file)
    assert (new.stat().st_mode, stat.S_IMODE(file.stat().st_mode)) == (usual.stat().st_mode, 0o640)


def test_saving_over_a_link_leaves_the_download_alone(file):
    (link := file.with_name("link.safetensors")).symlink_to(file)
    before = file.read_bytes()
    WEIGHTS.save(jax.tree.map(lambda x: -x, MODEL), link, like=link)
    assert file.read_bytes() == before != link.read_bytes()


def test_where_nothing_can_be_saved(file, monkeypatch):
    for path in (file.parent, file.with_suffix(".pt"), file.with_name(INDEX), f"{file}2/"):
        assert "one safetensors file" in refusal(WEIGHTS.save, MODEL, path)
    assert "and then a path" in refusal(WEIGHTS.save, file, MODEL)
    with pytest.raises(FileNotFoundError, match=r"no/x\.safetensors"):
        WEIGHTS.save(MODEL, file.parent / "no/x.safetensors")
    monkeypatch.setattr(os, "access", lambda *_: False)  # Root may write any file.
    with pytest.raises(PermissionError, match=r"model\.safetensors"):
        WEIGHTS.save(MODEL, file, like=file)


def test_a_mapping_needs_no_extra_and_a_file_names_it(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    monkeypatch.setitem(sys.modules, "safetensors.numpy", None)
    assert loads(TENSORS) and bits(WEIGHTS.state_dict(MODEL, TENSORS)) == bits(TENSORS)
    with pytest.raises(ModuleNotFoundError, match=r"jreshape\[weights\]"):
        loads(file)


def test_neither_flax_nor_pytorch_is_imported(file):
    code = """
import sys, jax, jreshape as jrs
weights = jrs.WeightMap([("a.weight", "a"), ("{*key}", None)])
path = sys.argv[1]
weights.save(weights.load(path, {"a": jax.ShapeDtypeStruct((3, 2), "f4")}), path, like=path)
print({"flax", "torch"} & set(sys.modules))
"""
    assert run_python("-c", code, file) == "set()\n"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pytorch_gives_a_mapping_and_loads_what_is_saved(tmp_path, dtype):
    torch = pytest.importorskip("torch")
    import safetensors.torch

    def make():
        layers = {"a": torch.nn.Linear(2, 3, bias=False), "b": torch.nn.Linear(4, 2, bias=False)}
        return torch.nn.ModuleDict(layers).to(getattr(torch, dtype))

    theirs, other = make(), make()
    like = {key: abstract(*x.shape, dtype=dtype) for key, x in LIKE.items()}
    assert "state_dict()" in refusal(WEIGHTS.load, theirs, like)
    model = WEIGHTS.load(dict(theirs.named_parameters()), like)
    assert model["a"].tolist() == theirs.a.weight.T.tolist()
    WEIGHTS.save(model, path := tmp_path / "model.safetensors", like=theirs.state_dict())
    safetensors.torch.load_model(other, path)
    torch.testing.assert_close(other.state_dict(), theirs.state_dict(), rtol=0, atol=0)
