"""The stored format: strict about what it holds, and sparing of what is sound."""

import json
import random
import shutil
import warnings

import numpy as np
import pytest
import safetensors.numpy
import torch

import mbrl_il
from mbrl_il import defaults
from mbrl_il.cli import main
from mbrl_il.errors import StorageError
from mbrl_il.storage.archive import pack, unpack
from mbrl_il.storage.journal import Journal
from mbrl_il.storage.schema import KINDS, class_of
from tests.run_toys import QUICK, Slider, same_data
from tests.test_stored_runs import EXPECTED, STORED

HEADER, BLOCK = 4096, 46  # bytes, for a Slider


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return mbrl_il.train(Slider, steps=60, out=tmp_path_factory.mktemp("run"), **QUICK)


@pytest.fixture
def folder(whole, tmp_path):
    return shutil.copytree(whole.folder, tmp_path / "run")


def edit(path, change):
    path.write_bytes(change(bytearray(path.read_bytes())))


def flip(at):
    return lambda content: content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]


def test_tensors_have_names(whole):
    tensors = safetensors.numpy.load_file(whole.folder / "agent.safetensors")
    np.testing.assert_array_equal(tensors["policy.network.weight0"], whole.policy.network.weight0)
    assert tensors["model.network.weight1"].shape == (4, 64, 64)


def test_the_journal_numbers_the_episodes(whole):
    notes = Journal(whole.folder / "transitions.bin", whole.problem).read().rows.notes
    assert notes["episode"][:, 0].tolist() == [row // 10 for row in range(60)]


def test_every_kind_has_its_class():
    assert len({class_of(kind) for kind in KINDS}) == len(KINDS)


@pytest.mark.parametrize("name", [name for name in EXPECTED if not name.startswith("own")])
def test_shipped_components_are_stored_by_listed_names_alone(name, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    rig = {"env": "Pendulum-v1"} if name == "logs_alone" else {}
    mbrl_il.resume(folder, steps=mbrl_il.load(folder).metrics[-1]["real_steps"] + 1, **rig)

    def check(node):
        if isinstance(node, list) and node[:1] == ["object"] and ":" not in node[2]:
            assert not node[4], node[2]
        for part in node.values() if isinstance(node, dict) else node:
            if isinstance(part, list | dict):
                check(part)

    for file in ("agent", "checkpoint"):
        manifest = unpack(folder / f"{file}.safetensors")[0]
        assert "mbrl_il" not in json.dumps(manifest)
        check(manifest)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("agent", '"offset":', '"shift":', "'normaliser' has the unknown entry 'shift'"),
        ("agent", '"normed": false, ', "", "'mlp' lacks the entry 'normed'"),
        ("agent", '"gaussian-actor"', '"beta-actor"', "unknown kind 'beta-actor'"),
        ("agent", '"policy.network.bias0"', '"bias"', "lacks the tensor 'bias'"),
        ("checkpoint", '"temperature":', '"heat":', "unknown entry 'heat'"),
        ("checkpoint", '"/planner/critic"', '"/planner/judge"', "where the config builds none"),
    ],
)
def test_a_missing_or_unknown_entry_is_named(file, old, new, message, folder):
    path = folder / f"{file}.safetensors"
    manifest, arrays, _ = unpack(path)
    path.write_bytes(pack(json.loads(json.dumps(manifest).replace(old, new)), arrays))
    with pytest.raises(StorageError, match=message):
        (mbrl_il.load if file == "agent" else mbrl_il.resume)(folder)


def test_an_unknown_tensor_is_named(folder):
    manifest, arrays, _ = unpack(folder / "agent.safetensors")
    (folder / "agent.safetensors").write_bytes(pack(manifest, arrays | {"extra": np.ones(1)}))
    with pytest.raises(StorageError, match="unknown tensor 'extra'"):
        mbrl_il.load(folder)


@pytest.mark.parametrize(
    ("damage", "lost", "message"),
    [
        (flip(HEADER + 30 * BLOCK + 9), [30], r"1 of its 60 rows are lost \(31\)"),
        (lambda c: c[: -10 * BLOCK] + bytes(10 * BLOCK), range(50, 60), r"\(51 to 60\)"),
        (lambda c: c[: -5 * BLOCK - 1], range(54, 60), r"cut short: 6 of its 60"),
        (lambda c: bytes(HEADER + 1) + c[HEADER + 1 :], [0], r"lost \(1\)"),
        (flip(20), [], "header .* is damaged"),
    ],
)
def test_a_damaged_journal_keeps_every_sound_row(damage, lost, message, whole, folder):
    edit(folder / "transitions.bin", damage)
    damaged = (folder / "transitions.bin").read_bytes()
    sound = np.delete(whole.data.all().to_matrix().numpy(), list(lost), 0)
    with pytest.warns(match=message):
        np.testing.assert_array_equal(mbrl_il.load(folder).data.all().to_matrix(), sound)
    env = Slider()
    with pytest.warns(match=message):
        agent = mbrl_il.resume(folder, env=env, steps=70)
    assert env.steps == 10 and agent.metrics[-1]["real_steps"] == 70  # lost steps were taken too
    np.testing.assert_array_equal(agent.data.all().to_matrix()[:-10], sound)
    assert (folder / "damaged-1/transitions.bin").read_bytes() == damaged
    with warnings.catch_warnings(action="error"):
        assert same_data(mbrl_il.load(folder), agent)
        assert len(mbrl_il.resume(folder, env=env, steps=75).data) == 75 - len(lost)


def test_any_flipped_bit_of_a_row_costs_that_row_alone(whole, folder):
    path, places = folder / "transitions.bin", random.Random(0)
    content, rows = path.read_bytes(), whole.data.all().to_matrix().numpy()
    for at in (places.randrange(HEADER, len(content)) for _ in range(200)):
        path.write_bytes(flip(at)(content))
        found = Journal(path, whole.problem).read().rows.to_matrix()
        np.testing.assert_array_equal(found, np.delete(rows, (at - HEADER) // BLOCK, 0))


def test_a_missing_journal_is_noticed_and_costs_nothing_more(folder):
    (folder / "transitions.bin").unlink()
    files = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.warns(match="is missing: 60 of its 60 rows"):
        assert mbrl_il.load(folder).round == 3
    with pytest.raises(StorageError, match="is missing.*Put that file back"):
        mbrl_il.resume(folder, steps=70)
    assert files == {path: path.read_bytes() for path in folder.iterdir()}


def test_the_journal_holds_further_fields(whole, tmp_path):
    widths = {"wished": 1, "crossed": 2, "action_mask": 3}
    journal = Journal(tmp_path / "journal", whole.problem, widths)
    journal.create(whole.data.all()[:15], 0)
    journal.read()
    journal.open()
    fields = {"wished": [[1.5]], "crossed": [[0, 1]], "action_mask": [[1, 0, 1]]}
    journal.append(whole.data.all()[20:21].to_matrix().numpy(), **fields)
    journal.amend(3, "set_aside", np.ones((1, 1)))
    journal.close()
    found = Journal(tmp_path / "journal", whole.problem).read()
    notes = found.rows.notes | {"action_mask": found.rows.action_mask}
    assert {name: notes[name][-1:].tolist() for name in fields} == fields and found.logged == 15
    assert notes["episode"][:, 0].tolist() == [0] * 10 + [1] * 5 + [2]
    assert notes["set_aside"].nonzero().tolist() == [[3, 0]] and not found.damage


def test_a_damaged_agent_is_kept(whole, folder):
    edit(folder / "agent.safetensors", flip(-9))
    damaged = (folder / "agent.safetensors").read_bytes()
    with pytest.warns(match="checksum does not match. That file is kept in"):
        mbrl_il.resume(folder)
    assert (folder / "damaged-1/agent.safetensors").read_bytes() == damaged
    obs = whole.data.all().obs
    assert torch.equal(mbrl_il.load(folder).policy.act(obs), whole.policy.act(obs))


def test_a_bad_line_of_the_log_does_not_block_the_run(folder):
    edit(folder / "metrics.jsonl", lambda content: b"\xff" + content[1:])
    with pytest.warns(match="Line 1 of .* is damaged"):
        agent = mbrl_il.resume(folder, steps=80)
    assert [row["round"] for row in agent.metrics] == [2, 3, 4]


def test_the_config_alone_decides_the_run(whole, tmp_path, monkeypatch):
    def retuned(problem):
        usual = tuned(problem)
        usual["gradient"]["horizon"], usual["gradient"]["rollouts"] = 5, 8
        usual["leader"]["rate"], usual["advantage"]["weight"] = 0.1, 1.0
        return usual

    tuned = defaults.options
    monkeypatch.setattr(defaults, "options", retuned)
    assert not same_data(mbrl_il.train(Slider, steps=60, out=False, **QUICK), whole)
    config = str(whole.folder / "config.yaml")
    assert main(["train", "--config", config, "--out", str(tmp_path / "again")]) == 0
    assert same_data(mbrl_il.load(tmp_path / "again"), whole)


def test_a_shipped_class_is_found_although_its_module_has_moved(tmp_path):
    folder = shutil.copytree(STORED / "ogd_table", tmp_path / "run")
    old = b"learner: mbrl_il.learners.descent.OnlineGradientDescent"
    edit(folder / "config.yaml", lambda content: content.replace(b"learner: ogd", old))
    assert old in (folder / "config.yaml").read_bytes()
    assert len(mbrl_il.resume(folder, steps=70).data) == 70


def test_a_resumed_run_keeps_each_option_of_its_components(folder):
    assert mbrl_il.resume(folder, **QUICK | {"planner.horizon": 12}).round == 3
    for change in ({"planner.horizon": 5}, {"planner": "gradient"}, {"model.members": 2}):
        with pytest.raises(mbrl_il.MbrlError, match="keeps its"):
            mbrl_il.resume(folder, **change)
