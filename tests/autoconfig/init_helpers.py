"""Write a data file, run `explora init` on it, and render the resulting rows."""

import json
from pathlib import Path

import pandas as pd
from exports import ROW_COUNT

from explora.cli import main
from explora.config.loader import load_config
from explora.dataset.sources import fetch_all_sources
from explora.dataset.splits import build_dataset
from explora.experiment.experiment import Experiment
from explora.scoring.scorer import Scorer


def write_data_file(name, content, header=True):
    if isinstance(content, str):
        Path(name).write_text(content)
    elif name.endswith(".parquet"):
        pd.DataFrame(map(content, range(ROW_COUNT))).to_parquet(name)
    elif name.endswith("sv"):
        frame = pd.DataFrame(map(content, range(ROW_COUNT)))
        frame.to_csv(name, index=False, header=header, sep="\t" if ".tsv" in name else ",")
    else:
        Path(name).write_text("\n".join(json.dumps(content(index)) for index in range(ROW_COUNT)))
    return name


def run_init(name, *arguments):
    assert main(["init", name, "--output", "c.yaml", *arguments]) == 0
    config = load_config("c.yaml")
    return Experiment(config, build_dataset(fetch_all_sources(config), config))


def render_row(experiment, marker="order 1004"):
    """Return the rendered question and solution of the row that contains `marker`."""
    template, examples = experiment.template, experiment.dataset.examples
    scorer = Scorer(experiment.config.task, Path())
    assert not any(
        scorer.compute_losses(
            [
                (template.parse(template.render_solution(example)), example)
                for example in examples[:20]
            ]
        )
    )
    (row,) = [example for example in examples if marker in example.text]
    return template.render_question(row.inputs), template.render_solution(row)
