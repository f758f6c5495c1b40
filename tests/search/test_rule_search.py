"""`RuleSearch` on the unstated-rules task, without a server."""

from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
from unstated_rules import KEYWORDS, RuleTask

from explora.search.rule_scope import ScopeIndex
from explora.search.rule_search import Instruction, RuleSearch

ROW_COUNT = 300


class ScriptedEnvironment:
    """Evaluates instructions with the model of `task`, and asks its teacher."""

    def __init__(self, task, max_rule_count=100):
        self.task = replace(task, row_words=12)
        self.rows = self.task.make_rows(range(ROW_COUNT))
        self.max_rule_count = max_rule_count
        self.call_count = 0

    def compute_loss(self, instruction, row):
        text, gold = self.rows[row]
        messages = [{"content": self.render_rules(instruction.rules)}, {"content": text}]
        return float(self.task.answer_query(messages) != gold)

    def render_rules(self, rules):
        return "\n".join(rules)

    def evaluate_trials(self, trials):
        self.call_count += len(trials)
        return {trial: self.compute_loss(*trial) for trial in trials}

    def propose_rules(self, requests, current_trials, max_calls):
        responses = list(map(self.generate_rules, requests[:max_calls]))
        self.call_count += len(responses)
        return responses + [[] for _ in requests[max_calls:]]

    def generate_rules(self, request):
        lines = [self.rows[row][0] for row in request.failure_rows]
        if request.shows_history:
            lines += [*request.instruction.rules, *request.rejected_rules]
        return self.task.propose_rules("\n".join(lines)).splitlines()[1:]

    def is_within_limits(self, instruction):
        return len(instruction.rules) <= self.max_rule_count

    def run_search(self, rules=(), initial_allowance=40, max_calls=270):
        """Return the search's result and its accuracy without the model's noise."""
        texts, answers = zip(*self.rows, strict=True)
        result = RuleSearch(
            self,
            ScopeIndex(texts, answers, np.zeros((ROW_COUNT, 1))),
            Instruction(tuple(rules)),
            {},
            initial_allowance=initial_allowance,
            max_calls=max_calls,
            seed=self.task.seed,
        ).run()
        assert self.call_count <= max_calls
        self.task = replace(self.task, model_error_rate=0)
        losses = [self.compute_loss(result.instruction, row) for row in range(ROW_COUNT)]
        return result, 1 - fmean(losses)


class ParaphrasingEnvironment(ScriptedEnvironment):
    """Its rules spell each keyword in reverse, so that they share no keyword with a row."""

    def generate_rules(self, request):
        return [rule[::-1] for rule in super().generate_rules(request)]

    def render_rules(self, rules):
        return "\n".join(rule[::-1] for rule in rules)


@pytest.mark.parametrize(
    ("environment_class", "task"),
    [
        (ScriptedEnvironment, RuleTask()),
        (ScriptedEnvironment, RuleTask(rules_per_response=1)),
        (ScriptedEnvironment, RuleTask(teacher_error_rate=0.6, last_rule_wins=True)),
        (ScriptedEnvironment, RuleTask(model_error_rate=0.1)),
        (ParaphrasingEnvironment, RuleTask()),
    ],
)
def test_rules_are_learned_from_unreliable_teacher(environment_class, task):
    accuracies = [
        environment_class(replace(task, seed=seed)).run_search((), 80, 540)[1] for seed in range(3)
    ]
    assert min(accuracies) >= 0.9 and fmean(accuracies) >= 0.96


def test_search_is_deterministic_and_has_evidence_for_every_rule():
    (result, _), (repeated_result, _) = (ScriptedEnvironment(RuleTask()).run_search() for _ in "ab")
    assert result == repeated_result and result.gain > 0.6
    assert all(result.evidence[rule].net_fixes > 0 for rule in result.instruction.rules)


def test_useless_teacher_costs_initial_allowance_and_rarely_changes_noisy_model():
    """Every proposal is wrong, and a fifth of the answers change with the prompt."""
    task = RuleTask(teacher_error_rate=1, model_error_rate=0.2)
    environments = [ScriptedEnvironment(replace(task, seed=seed)) for seed in range(20)]
    results = [environment.run_search()[0] for environment in environments]
    assert sum(bool(result.instruction.rules) for result in results) <= 1
    assert fmean(environment.call_count for environment in environments) <= 44


@pytest.mark.parametrize("last_rule_wins", [False, True])
def test_inherited_wrong_rule_is_replaced_and_right_rules_remain(last_rule_wins):
    task = RuleTask(last_rule_wins=last_rule_wins)
    rules = [f"Send {keyword} to {task.get_queue(keyword)}." for keyword in KEYWORDS[:16]]
    result, accuracy = ScriptedEnvironment(replace(task, queue_offset=1)).run_search(rules, 80)
    assert accuracy == 1 and set(rules) - set(result.instruction.rules) == {rules[0]}


def test_harmful_rule_is_dropped_without_teacher():
    environment = ScriptedEnvironment(RuleTask(rule_count=2, rules_per_response=0))
    environment.rows = [
        [text, "general" if "voucher" in text else gold] for text, gold in environment.rows
    ]
    result, accuracy = environment.run_search(
        ["Send voucher to legal.", "Send pallet to shipping."]
    )
    assert accuracy == 1 and result.instruction.rules == ("Send pallet to shipping.",)


def test_overly_broad_rule_is_rejected():
    environment = ScriptedEnvironment(RuleTask(rule_count=4))
    rules = [
        f"Send {keyword} to {environment.task.get_queue(keyword)}." for keyword in KEYWORDS[1:4]
    ]
    environment.generate_rules = lambda _: [f"Send {', '.join(KEYWORDS[:4])} to billing."]
    result, accuracy = environment.run_search(rules, 80)
    assert set(rules) <= set(result.instruction.rules) and accuracy >= 0.75


def test_rule_count_respects_environment_limit():
    result, _ = ScriptedEnvironment(RuleTask(), max_rule_count=5).run_search()
    assert len(result.instruction.rules) == 5
