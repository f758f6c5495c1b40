"""CAPO, with a population and blocks small enough for a few generations within the budget."""

import random

import numpy as np
import pandas as pd
from promptolution.llms.base_llm import BaseLLM
from promptolution.optimizers.capo import CAPO
from promptolution.tasks.classification_tasks import ClassificationTask
from promptolution.utils.templates import CAPO_FEWSHOT_TEMPLATE

from explora.optimizers import OptimizerContext
from explora.prompt.prompt import PromptSpec

from peers import Proposer, build_prompt, split_examples

POPULATION_SIZE = 4
CROSSOVERS_PER_GENERATION = 2
BLOCK_COUNT = 5
BLOCK_BUDGET_FRACTION = 0.025
PARAPHRASE_INSTRUCTION = "Reword this instruction for a language model, and say nothing else."


class MetaModel(BaseLLM):
    """Adapts a `Proposer` to promptolution's model interface."""

    def __init__(self, proposer: Proposer) -> None:
        super().__init__()
        self.proposer = proposer

    def _get_response(self, prompts, system_prompts):
        """Wrap a response that lacks the requested tags, so that CAPO uses all of it."""
        responses = self.proposer.generate_batch(prompts)
        return [text if "</prompt>" in text else f"<prompt>{text}</prompt>" for text in responses]


class CandidateRecordingTask(ClassificationTask):
    """Registers each candidate with the predictor, which otherwise receives only its text."""

    def evaluate(self, prompts, predictor, *args, **kwargs):
        predictor.candidates_by_text |= {str(prompt): prompt for prompt in prompts}
        return super().evaluate(prompts, predictor, *args, **kwargs)


class Predictor:
    """Answers through explora's evaluator, and acts as the callback that enforces the budget."""

    extraction_description = "The reply must be the label alone."

    def __init__(self, context: OptimizerContext, llm: MetaModel) -> None:
        self.llm = llm
        self.candidates_by_text = {}
        self._context = context
        self._call_count = 0
        self._examples_by_text = {row.text: row for row in context.candidates.retrieval_rows}
        self._examples_by_shot = {
            CAPO_FEWSHOT_TEMPLATE.replace("<input>", row.text).replace("<output>", row.answer): row
            for row in context.candidates.retrieval_rows
        }

    def convert_candidate(self, candidate) -> PromptSpec:
        """Return the prompt with a CAPO candidate's instruction and distinct exemplars."""
        exemplars = dict.fromkeys(self._examples_by_shot[shot] for shot in candidate.few_shots)
        return build_prompt(self._context, candidate.instruction, list(exemplars))

    def predict(self, prompts, xs, system_prompts=None):
        """Return each parsed answer twice: as CAPO's prediction and as its raw response."""
        items = [
            (self.convert_candidate(self.candidates_by_text[prompt]), self._examples_by_text[text])
            for prompt, text in zip(prompts, xs, strict=True)
        ]
        self._call_count += len(items)
        answers = [(result.answer or "").lower() for result in self._context.evaluate_round(items)]
        return answers, answers

    def on_step_end(self, optimizer) -> bool:
        """Return whether to continue: the remaining budget must exceed half a generation."""
        budget = self._context.budget
        generation_calls = CROSSOVERS_PER_GENERATION * BLOCK_COUNT * BLOCK_BUDGET_FRACTION * budget
        return self._call_count + self.llm.proposer.call_count + generation_calls / 2 < budget

    def on_train_end(self, optimizer) -> bool:
        return True


def run_capo(context: OptimizerContext) -> PromptSpec:
    """Return CAPO's best prompt, starting from the task's instruction and paraphrases of it."""
    random.seed(context.search_config.seed)
    np.random.seed(context.search_config.seed)
    block_size = int(BLOCK_BUDGET_FRACTION * context.budget)
    instruction = context.experiment.template.instruction
    train, validation = (
        pd.DataFrame([{"x": example.text, "y": example.answer} for example in examples])
        for examples in split_examples(context, BLOCK_COUNT * block_size)
    )
    proposer = Proposer(context)
    meta_model = MetaModel(proposer)
    predictor = Predictor(context, meta_model)
    task = CandidateRecordingTask(
        validation, instruction, n_subsamples=block_size, eval_strategy="sequential_block"
    )
    paraphrase_prompts = [f"{PARAPHRASE_INSTRUCTION}\n\n{instruction}"] * (POPULATION_SIZE - 1)
    optimizer = CAPO(
        predictor,
        task,
        meta_model,
        [instruction, *proposer.generate_batch(paraphrase_prompts)],
        crossovers_per_iter=CROSSOVERS_PER_GENERATION,
        upper_shots=context.search_config.shots,
        max_n_blocks_eval=BLOCK_COUNT,
        create_fs_reasoning=False,
        df_few_shots=train,
        callbacks=[predictor],
    )
    return predictor.convert_candidate(optimizer.optimize(context.budget)[0])
