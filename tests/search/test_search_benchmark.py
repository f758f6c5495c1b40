"""The benchmark script that replays subset searches on recorded outcome tables."""

import json
import runpy
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from explora.search import SEARCH_CLASSES

from conftest import REPOSITORY_ROOT

benchmark = runpy.run_path(str(REPOSITORY_ROOT / "benchmarks" / "search.py"))
main, Table = benchmark["main"], benchmark["Table"]


@pytest.fixture
def table_directory(tmp_path: Path) -> Path:
    """Write a table of six subsets, of which only one is ever correct, so the gain is 5/6."""
    subsets = np.array(list(product([0, 1], [2, 3, 4])), dtype=np.uint8)
    correct = np.zeros((6, 41), dtype=bool)
    correct[4] = True
    np.savez(
        tmp_path / "toy.npz",
        subsets=subsets,
        correct=correct,
        prediction=correct.astype(np.uint16),
        vocab=["no", "yes"],
        candidate_embeddings=np.ones((5, 3), dtype=np.float16),
        candidate_answers=["yes"] * 5,
        candidate_tokens=np.full(5, 100, dtype=np.uint8),
        example_embeddings=np.ones((41, 3), dtype=np.float16),
        example_answers=["yes"] * 41,
        example_tokens=np.full(41, 7, dtype=np.uint8),
    )
    return tmp_path


def test_json_output_has_mean_gain_per_method(
    table_directory: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    main([str(table_directory), "--budget", "100", "--seeds", "2", "--json"])
    assert json.loads(capsys.readouterr().out) == dict.fromkeys(SEARCH_CLASSES, 83.333)


def test_replay_uses_half_the_examples_and_counts_each_prefix_once(table_directory: Path) -> None:
    replay = Table(table_directory / "toy.npz").replay(SEARCH_CLASSES["random-search"], 1000, 0)
    assert len(replay.outcomes) == 6 * 20
    assert replay.tokens == 6 * 200 + 6 * 20 * 7


def test_gain_is_measured_on_held_out_examples(table_directory: Path) -> None:
    table = Table(table_directory / "toy.npz")
    table.examples.lengths[:] = range(41)
    search_indices = table.replay(SEARCH_CLASSES["halving"], 100, 0).problem.examples.lengths
    table.correct[:] = False
    table.correct[4, search_indices] = True
    assert table.replay(SEARCH_CLASSES["halving"], 100, 0).gain == 0


def test_prints_tables_and_plots(table_directory: Path, capsys: pytest.CaptureFixture[str]) -> None:
    plot_path = table_directory / "img" / "gain.png"
    options = ["--budget", "50,100", "--seeds", "2", "--methods", "halving", "--spread"]
    main([str(table_directory), *options, "--plot", str(plot_path)])
    output = capsys.readouterr().out
    assert output.count("| toy | 83.3 ± 0.0 |") == 2
    assert "prompt tokens" in output
    assert "| matter little: toy | 0% |" in output
    assert plot_path.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("options", [["--methods", "halfing"], ["--budget", "0"], ["--seeds", "0"]])
def test_invalid_options_exit_with_2(table_directory: Path, options: list[str]) -> None:
    with pytest.raises(SystemExit, match="2"):
        main([str(table_directory), *options])


def test_directory_without_tables_exits_with_2(tmp_path: Path) -> None:
    with pytest.raises(SystemExit, match="2"):
        main([str(tmp_path)])
    np.savez(tmp_path / "other.npz", values=[1])
    with pytest.raises(SystemExit, match="2"):
        main([str(tmp_path)])


def test_adaptive_beats_explora_on_recorded_outcomes(public_data, capsys):
    if not (outcome_directory := public_data.parent / "outcomes").is_dir():
        pytest.skip("no recorded outcomes beside EXPLORA_DATA")
    options = ["--budget", "400", "--seeds", "3", "--methods", "adaptive,explora", "--json"]
    main([str(outcome_directory), *options])
    gains = json.loads(capsys.readouterr().out)
    assert gains["adaptive"] > max(6, gains["explora"] + 1)


def test_adaptive_beats_explora_on_a_generated_table(tmp_path, capsys):
    """Each exemplar has an additive effect on the logit, and each example a difficulty."""
    rng = np.random.default_rng(0)
    subsets = np.array(list(product(*np.arange(20).reshape(5, 4))), dtype=np.uint8)
    skill = rng.normal(0, 0.4, 20)[subsets].sum(axis=1)
    correct = skill[:, None] + rng.normal(0, 1, 400) > rng.logistic(size=(len(subsets), 400))
    gold = np.arange(400) % 2
    np.savez(
        tmp_path / "generated.npz",
        subsets=subsets,
        correct=correct,
        prediction=np.where(correct, gold, 1 - gold).astype(np.uint16),
        vocab=["no", "yes"],
        candidate_embeddings=rng.normal(size=(20, 8)).astype(np.float16),
        candidate_answers=["no", "yes"] * 10,
        candidate_tokens=np.full(20, 30, dtype=np.uint8),
        example_embeddings=rng.normal(size=(400, 8)).astype(np.float16),
        example_answers=["no", "yes"] * 200,
        example_tokens=np.full(400, 7, dtype=np.uint8),
    )
    options = ["--budget", "400", "--seeds", "6", "--methods", "adaptive,explora", "--json"]
    main([str(tmp_path), *options])
    gains = json.loads(capsys.readouterr().out)
    assert gains["adaptive"] > gains["explora"] + 3 > 3
