import json
import random
import shutil

import pytest
import torch

import seq2seq
from seq2seq import InputError, Translator

from .conftest import HERE

PAIRS = HERE / "format1" / "pairs.txt"
STORED = {
    "format1/default": ("He's there.", "Il est là."),
    "format1/textbook": ("He's there.", "il est là ."),
    "format2/subwords": ("He's there. I'm sad. 😀", "Il est là. Je suis triste. 😀"),
    "format2/characters": ("He's there.", "Il est là."),
    "format3/subwords": ("He's there. I'm sad. 😀", "Il est là. Je suis triste. 😀"),
    "format3/pointer": ("He's there.", "Il est là."),
}


@pytest.fixture(params=["format1/default", "format3/subwords"])
def folder(request, tmp_path):
    return shutil.copytree(HERE / request.param, tmp_path / "model")


def edit_config(folder, **settings):
    config = json.loads((folder / "config.json").read_text())
    config["settings"] |= settings
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("name", STORED)
def test_stored_folders_still_open_and_resume(cli, tmp_path, no_plot, name):
    source, target = STORED[name]
    assert Translator.load(HERE / name).translate([source]) == [target]
    shutil.copytree(HERE / name, tmp_path, dirs_exist_ok=True)
    for epochs in (61, 62):
        result = cli("train", PAIRS, "--out", tmp_path, "--resume", "--epochs", epochs)
        assert (result.code, result.err.count("validation loss")) == (0, 1)
    assert Translator.load(tmp_path).translate([source]) == [target]


@pytest.mark.parametrize("name", STORED)
def test_training_goes_on_from_a_model_with_new_letters_and_words(tmp_path, no_plot, name):
    new = [("I'm Zoë.", "Zoë, voilà ß."), ("I'm Zoë!", "Zoë, voilà ß!")]
    before = {path: path.read_bytes() for path in (HERE / name).iterdir()}
    old = Translator.load(HERE / name)
    still = seq2seq.train(new, tmp_path / "still", start_from=HERE / name, epochs=1, rate=0)
    for key, weight in old.model.state_dict().items():
        assert torch.equal(still.model.state_dict()[key][: len(weight)], weight)
    assert old.target.encode([new[0][1]]) != still.target.encode([new[0][1]])
    assert still.score(new)[0] > -torch.inf
    moved = seq2seq.train(new, tmp_path / "moved", start_from=HERE / name, epochs=8, rate=0.02)
    assert moved.score(new)[0] > still.score(new)[0]
    assert before == {path: path.read_bytes() for path in (HERE / name).iterdir()}
    with pytest.raises(InputError, match="cannot go on with --hidden 64"):
        seq2seq.train(new, tmp_path / "other", start_from=HERE / name, hidden=64)


@pytest.mark.parametrize("name", ["model.safetensors", "checkpoint.safetensors"])
@pytest.mark.parametrize(
    "harm",
    [
        lambda content: content[: len(content) // 2].ljust(len(content), b"\0"),
        lambda content: content[:-5000] + b"\xff" * 4096 + content[-904:],
        lambda content: content[:-1],
    ],
    ids=["zeros", "0xff", "cut short"],
)
def test_damaged_weights_are_noticed(cli, folder, name, harm):
    (folder / name).write_bytes(harm((folder / name).read_bytes()))
    resume = "train", PAIRS, "--resume", "--out"
    result = cli(*(resume if "checkpoint" in name else ["translate"]), folder)
    assert result.code == 1
    assert f"{name} is damaged" in result.err


@pytest.mark.parametrize(
    "settings",
    [{"layers": 10**6}, {"hidden": 384.0}, {"hidden": 4096, "layers": 16}, {"attention": "no"}],
)
def test_a_config_is_checked_before_anything_is_built(folder, monkeypatch, settings):
    monkeypatch.setattr("seq2seq.translator.build_model", pytest.fail)
    edit_config(folder, **settings)
    with pytest.raises(InputError, match=r"config\.json is damaged.*(must be|the limit is)"):
        Translator.load(folder)


def test_a_newer_format_is_named(folder):
    (folder / "config.json").write_text('{"format": 4}')
    with pytest.raises(InputError, match="has format 4"):
        Translator.load(folder)


def test_a_changed_setting_is_noticed(tmp_path):
    folder = shutil.copytree(HERE / "format2/subwords", tmp_path / "model")
    edit_config(folder, heads=1)
    with pytest.raises(InputError, match=r"config\.json is damaged or changed"):
        Translator.load(folder)


def test_drawn_damage_is_refused_or_harmless(folder):
    """Format 1 has no checksums, so there it is enough that nothing crashes."""
    generator, refused = random.Random(0), 0
    expected = Translator.load(folder).n_best(["I'm sad."], 1)
    sealed = (folder / "copy.json").exists()
    files = sorted(path for path in folder.iterdir() if "checkpoint" not in path.name)
    for _ in range(150):
        path = generator.choice(files)
        content = path.read_bytes()
        at = generator.randrange(min(len(content), generator.choice([100, 3000, 10**6])))
        patch = generator.choice([generator.randbytes(1), b"9", b"", b"[" * 2000, b"1e999"])
        path.write_bytes(content[:at] + patch + content[at + 1 :])
        try:
            found = Translator.load(folder).n_best(["I'm sad."], 1)
            assert found == expected or not sealed
        except InputError:
            refused += 1
        path.write_bytes(content)
    assert refused > 75
