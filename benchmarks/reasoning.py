"""Run `select` with its defaults on the scripted models of the tests.

    python benchmarks/reasoning.py word-problems --seeds 5
    python benchmarks/reasoning.py classification --seeds 5 [--set task.explanation=none]

The first reports the published prompt's accuracy on unseen rows beside the model's best. The second
uses models that gain nothing from reasoning and write `--words` words when asked to reason. Calls
and tokens cover the whole run, the test included. Each seed has its own rows.
"""

import argparse
import io
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import word_problems

import explora

import topics
from conftest import Project
from scripted import ScriptedServer

DEFAULT_BUDGET = 800
ROW_COUNT = 400
TOPIC_MODELS = {
    model_class.__name__: model_class()
    for model_class in (
        topics.ExemplarCopyingModel,
        topics.StarSensitiveModel,
        topics.PromptInvariantModel,
        topics.NoisyModel,
        topics.InstructionSensitiveModel,
    )
}


def list_row_numbers(seed: int) -> range:
    """Return the training rows of `seed`. They stay below the unseen rows, which start at 9000."""
    start = seed * ROW_COUNT % 8000
    return range(start, start + ROW_COUNT)


def run_select(project: Project, settings: list[str]) -> tuple[dict, list[float]]:
    """Return the summary of a first run, and its calls, reasoning calls and tokens."""
    project.server.requests.clear()
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        summary = project.select(*settings, "data.caps.test=500")
    return summary, [
        len(project.server.requests),
        len(word_problems.list_reasoning_requests(project.server)),
        summary["tokens"]["prompt"] + summary["tokens"]["completion"],
    ]


def measure_word_problems(
    project: Project, name: str, settings: list[str], seed: int
) -> list[float]:
    """Return the accuracy and the usage of one run on a model of `word_problems.MODELS`."""
    model = word_problems.MODELS[name]
    word_problems.configure_word_problems(project, model, DEFAULT_BUDGET, list_row_numbers(seed))
    summary, usage = run_select(project, settings)
    return [
        word_problems.compute_served_accuracy(explora.load(summary["prompt"]), model, 1000),
        *usage,
    ]


def measure_classification(
    word_count: int, project: Project, name: str, settings: list[str], seed: int
) -> list[float]:
    """Return the accuracy and the usage of one run on a model of `TOPIC_MODELS`."""
    model = TOPIC_MODELS[name]
    rows = list(map(topics.make_topic_row, list_row_numbers(seed)))
    topics.configure_auto_search(project, model, rows, DEFAULT_BUDGET)
    project.server.generate_response = word_problems.add_useless_reasoning(model, word_count)
    project.server.count_completion_tokens = word_problems.count_words
    summary, usage = run_select(project, settings)
    return [topics.compute_prompt_accuracy(explora.load(summary["prompt"]).spec, model), *usage]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["word-problems", "classification"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--words", type=int, default=300)
    parser.add_argument("--model", default="", help="only the models whose name contains this")
    parser.add_argument("--set", action="append", default=[], help="a config override")
    options = parser.parse_args()
    names, measure_run = list(word_problems.MODELS), measure_word_problems
    if options.suite == "classification":
        names, measure_run = list(TOPIC_MODELS), partial(measure_classification, options.words)

    server = ScriptedServer()
    print("model | best single call | accuracy by seed | most calls | reasoning calls | tokens")
    with tempfile.TemporaryDirectory() as directory:
        project = Project(Path(directory), server)
        project.uses_prefect = False
        for index, name in enumerate(name for name in names if options.model in name):
            runs = []
            for seed in range(options.seeds):
                run_name = f"model-{index}-seed-{seed}"  # no run reuses another's responses
                settings = [f"name={run_name}", f"model.name={run_name}", f"search.seed={seed}"]
                runs.append(measure_run(project, name, settings + options.set, seed))
            accuracies, calls, reasoning_calls, tokens = zip(*runs, strict=True)
            model = word_problems.MODELS.get(name)
            cells = [
                name,
                f"{100 * model.best_accuracy:.0f}" if model else "",
                " ".join(f"{100 * accuracy:.0f}" for accuracy in accuracies),
                f"{max(calls)} | {fmean(reasoning_calls):.0f} | {fmean(tokens):.0f}",
            ]
            print(" | ".join(cells), flush=True)
    server.close()


if __name__ == "__main__":
    main()
