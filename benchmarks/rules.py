"""Rule learning on the scripted task of tests/unstated_rules.py, by `auto` and by GEPA.

    python benchmarks/rules.py --budget 400 --methods auto,gepa --task '{rules_per_response: 16}'

The task has 16 unstated rules. The model follows the rules that it is given and ignores exemplars,
and the teacher is wrong a third of the time. `--task` changes a field of `RuleTask`.
GEPA replaces its whole instruction, so a fair comparison needs a response that can hold every rule.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from pkgutil import resolve_name
from statistics import fmean

import yaml

from explora.config.loader import load_config
from explora.optimizers import OptimizerContext, resolve_optimizer
from explora.prompt.prompt import PromptSpec

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from unstated_rules import TEACHER_MODEL, RuleTask

from contexts import open_optimizer_context
from scripted import ScriptedServer, write_csv

ROW_COUNT = 600


def select_prompt(method: str, context: OptimizerContext) -> PromptSpec:
    """Return the prompt that `method` selects."""
    if method == "gepa":
        return resolve_name("peers.gepa_optimizer:run_gepa")(context)
    return resolve_optimizer(method, context.experiment.config).fit(context).prompts[0]


def measure_run(task: RuleTask, method: str, overrides: list[str]) -> tuple[float, int, int]:
    """Return the accuracy of the selected prompt, the number of calls, and the teacher's part."""
    server = ScriptedServer()
    server.generate_response = task.generate_response
    with tempfile.TemporaryDirectory() as directory:
        config_path = Path(directory, "config.yaml")
        config_path.write_text(yaml.safe_dump(task.build_config(server.url)))
        write_csv(Path(directory, "train.csv"), task.make_rows(range(ROW_COUNT)))
        with open_optimizer_context(load_config(config_path, overrides)) as (_, context):
            template = select_prompt(method, context).template
    server.close()
    accuracy = task.compute_accuracy(lambda text: template.render_messages((), {"text": text}))
    teacher_call_count = sum(body["model"] == TEACHER_MODEL for body in server.requests)
    return accuracy, len(server.requests), teacher_call_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=int, default=800)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--methods", default="auto")
    parser.add_argument("--task", type=yaml.safe_load, default={}, help="such as {rule_count: 8}")
    parser.add_argument("--set", action="append", default=[], help="a config override")
    options = parser.parse_args()
    print("method | accuracy | by seed | calls | teacher calls")
    for method in options.methods.split(","):
        runs = [
            measure_run(
                RuleTask(seed=seed, **options.task),
                method,
                [f"search.budget={options.budget}", f"search.seed={seed}", *options.set],
            )
            for seed in range(options.seeds)
        ]
        accuracy, call_count, teacher_call_count = map(fmean, zip(*runs, strict=True))
        by_seed = ", ".join(f"{100 * run[0]:.1f}" for run in runs)
        call_counts = f"{call_count:.0f} | {teacher_call_count:.0f}"
        print(f"{method} | {100 * accuracy:.1f} | {by_seed} | {call_counts}")


if __name__ == "__main__":
    main()
