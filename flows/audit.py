"""The `audit` flow: finding the training rows whose answer is probably incorrect."""

from prefect import State

from explora.commands.audit import rank_label_issues
from explora.config import Config
from explora.core.errors import InputError
from explora.core.results import Suspect
from explora.dataset.loading import UnsplitDataset
from explora.evaluation.records import EvaluationRecorder
from explora.evaluation.run import Run
from explora.experiment.experiment import open_embedder, resolve_embedder_name
from explora.flows.flow_decorator import define_flow
from explora.flows.parameters import ConfigParameter, OverridesParameter, resolve_config_parameter
from explora.store.run_history import load_answer_votes
from explora.tasks import data_loading, execution, reporting
from explora.tasks.execution import run_task

MIN_LABEL_DETECTION_ROWS = 100
"""With fewer rows, the data cannot show whether the answers form a closed set."""
_STORED_COLUMNS = ("suggested", "suspicion", "belief", "votes", "votes_against")


@define_flow("explora-audit")
def audit(config: ConfigParameter, overrides: OverridesParameter = "") -> State[list[Suspect]]:
    """Rank the training rows by how likely their answer is wrong. No model is called."""
    with (
        reporting.report_failures(),
        execution.start_run(Run(*resolve_config_parameter(config, overrides), "audit")) as run,
    ):
        if not run.config.data.train:
            raise InputError("data.train is required")
        dataset = data_loading.load_whole_file(run.config.data.train, run.config)
        label_issues = run_task("rank", lambda: _rank_rows(run.config, dataset, run.recorder))
        _store_label_issues(run, label_issues)
    return reporting.report_audit(label_issues)


def _rank_rows(
    config: Config, dataset: UnsplitDataset, recorder: EvaluationRecorder
) -> list[Suspect]:
    rows = dataset.examples
    votes = load_answer_votes(config.workspace_directory, config.name)
    answer_format = config.task.build_answer_format(dataset.labels)
    may_have_labels = (
        len(rows) < MIN_LABEL_DETECTION_ROWS
        and config.task.labels == "auto"
        and answer_format.is_single_line
    )
    uses_classifier = bool(dataset.labels) or may_have_labels
    if not (uses_classifier or any(row.id in votes for row in rows)):
        raise InputError(
            "the answers form no closed set of labels, so audit needs a model's answers to these "
            "rows: run explora select or explora evaluate first, or list task.labels"
        )
    # An erasure finds the rows' embeddings through these records.
    recorder.record_examples({"audited": rows})
    embedder = (
        open_embedder(config, resolve_embedder_name(config, rows)) if uses_classifier else None
    )
    return rank_label_issues(rows, answer_format, votes, embedder)


def _store_label_issues(run: Run, label_issues: list[Suspect]) -> None:
    run_columns = {"run_id": run.id, "name": run.config.name, "audited_at": run.started_at}
    rows_by_id = {}
    # In reverse order, duplicate rows end up with the best of their ranks.
    for rank, issue in reversed(list(enumerate(label_issues, 1))):
        issue_columns = {name: value for name, value in issue.items() if name in _STORED_COLUMNS}
        rows_by_id[issue["id"]] = {
            **run_columns,
            "example_id": issue["id"],
            "rank": rank,
            **issue_columns,
        }
    run.store.append_rows("audits", list(rows_by_id.values()))
