"""The contents of the wheels, and explora-runtime in an otherwise empty virtual environment."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from explora.core.example import Example
from explora.experiment.classifier_training import build_classifier_index
from explora.prompt.prompt import PromptSpec
from explora.prompt.serialization import deserialize_prompt, serialize_prompt
from explora.retrieval.hybrid_selector import HybridSelector

from conftest import REPOSITORY_ROOT
from scripted import make_row

FIXTURE_DIRECTORY = REPOSITORY_ROOT / "tests" / "upgrades" / "format_1"
WORKSPACE = FIXTURE_DIRECTORY / "workspace"
EXPECTED_REQUESTS = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())["requests"]
STATIC_PROMPT = "fixed/prompt.json"
PER_QUERY_PROMPT = "nearest/prompt.json"
QUERY_TEXT = EXPECTED_REQUESTS[STATIC_PROMPT][-1]["content"].removeprefix("Text: ")
HEAVY_PACKAGES = {
    "torch",
    "transformers",
    "ray",
    "prefect",
    "duckdb",
    "pyarrow",
    "pydantic",
    "scipy",
}
EMBEDDER_MEGABYTES = 91
# The environment variable, unlike `--constraint`, also applies to builds.
PINNED_ENVIRONMENT = os.environ | {"PIP_CONSTRAINT": str(REPOSITORY_ROOT / "constraints.txt")}


def run_command(*command, **options):
    """Run `command`, assert that it succeeds, and return its standard output."""
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


class VirtualEnvironment:
    """An initially empty environment that represents an application's install."""

    def __init__(self, directory, base_python=sys.executable):
        run_command(base_python, "-m", "venv", "--without-pip", directory)
        self.directory = directory
        self.python = directory / "bin" / "python"

    def install_packages(self, *arguments, environment=PINNED_ENVIRONMENT):
        pip_command = [sys.executable, "-m", "pip", "--python", self.python]
        run_command(*pip_command, "install", *arguments, env=environment)

    @property
    def size_megabytes(self):
        return sum(path.stat().st_size for path in (self.directory / "lib").rglob("*")) / 1e6

    @property
    def package_names(self):
        return {path.name for path in self.directory.glob("lib/*/site-packages/*")}

    def evaluate_expression(self, expression, prompt_path):
        """Return the value of `expression` with `prompt` loaded, or an `ExploraError` message."""
        code = f"""import explora, json
try:
    prompt = explora.load({str(WORKSPACE / prompt_path)!r})
    print(json.dumps({expression}))
except explora.ExploraError as error:
    print(json.dumps(str(error)))"""
        return json.loads(run_command(self.python, "-I", "-c", code))

    def render_request(self, prompt_path):
        return self.evaluate_expression(f"prompt.render(text={QUERY_TEXT!r})", prompt_path)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A new git repository with a copy of the working tree, including uncommitted changes."""
    directory = tmp_path_factory.mktemp("repository")
    ignore_bytecode = shutil.ignore_patterns("__pycache__")
    for name in ("data", "explora", "flows", "runtime", "tasks"):
        shutil.copytree(REPOSITORY_ROOT / name, directory / name, ignore=ignore_bytecode)
    for name in ("LICENSE", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(REPOSITORY_ROOT / name, directory)
    author_options = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    run_command("git", "init", cwd=directory)
    run_command("git", "add", ".", cwd=directory)
    run_command("git", *author_options, "commit", "--no-gpg-sign", "-m", "All", cwd=directory)
    return directory


def format_runtime_url(repository):
    return f"git+file://localhost{repository}#subdirectory=runtime"


def build_wheel(source, output_directory):
    arguments = ["wheel", "--no-deps", "-w", output_directory, source]
    run_command(sys.executable, "-m", "pip", *arguments, env=PINNED_ENVIRONMENT)
    (wheel_path,) = output_directory.glob("*.whl")
    return wheel_path


def write_modified_prompt(output_directory, prompt_path, section, **updates):
    """Write a copy of a fixture prompt with `updates` applied to `section`, and return its path."""
    document = json.loads((WORKSPACE / prompt_path).read_text())
    document[section] |= updates
    output_path = output_directory / "modified.json"
    output_path.write_text(json.dumps(document))
    return output_path


def write_cascade_prompt(output_directory):
    """Return a classifier-guided prompt and its file. A row's first word determines its label."""
    document = json.loads((WORKSPACE / PER_QUERY_PROMPT).read_text())
    base_prompt = deserialize_prompt(document, None)
    label_by_word = {"apple": "red", "river": "blue", "comet": "green"}
    texts = [text for text, _ in map(make_row, range(70)) if text.split()[0] in label_by_word]
    examples = [Example.create({"text": text}, label_by_word[text.split()[0]]) for text in texts]
    embedder = base_prompt.selectors[0].embedder
    index = build_classifier_index(examples, embedder(texts), embedder)
    selector = HybridSelector(index, "guided", 4, confidence_threshold=0.99)
    prompt = PromptSpec(base_prompt.template, (selector,))
    output_path = output_directory / "cascade.json"
    output_path.write_text(json.dumps(document | serialize_prompt(prompt, document, [])))
    return prompt, output_path


def check_base_install(venv, tmp_path):
    assert venv.size_megabytes < 30
    assert venv.render_request(STATIC_PROMPT) == EXPECTED_REQUESTS[STATIC_PROMPT]

    path = write_modified_prompt(tmp_path, STATIC_PROMPT, "task", explanation="before")
    expression = "prompt.factuality('A comet.\\nAnswer: red', text='a comet')"
    assert venv.evaluate_expression(expression, path) == 1

    json_task = {"template": "<{{ text }}>", "metric": "json", "schema": '{"required": ["a"]}'}
    path = write_modified_prompt(tmp_path, STATIC_PROMPT, "task", labels=[], **json_task)
    assert venv.evaluate_expression("prompt.parse('{\"a\": 1}')", path) == {"a": 1}
    expression = "prompt.spec.template.render_question({'text': 'x'})"
    assert venv.evaluate_expression(expression, path) == "<x>"

    assert "[per-query]" in venv.render_request(PER_QUERY_PROMPT)
    error_message = venv.evaluate_expression("prompt.example_selector()", STATIC_PROMPT)
    assert "pip install langchain-core" in error_message


def check_per_query_install(venv, tmp_path):
    assert not HEAVY_PACKAGES & venv.package_names
    assert venv.render_request(PER_QUERY_PROMPT) == EXPECTED_REQUESTS[PER_QUERY_PROMPT]

    prompt, path = write_cascade_prompt(tmp_path)
    texts = ["apple item 900", "river apple comet"]
    selections = prompt.select_exemplars([{"text": text} for text in texts])
    expected_ids = [[exemplar.id for exemplar in exemplars] for exemplars in selections]
    expression = f"[[exemplar.id for exemplar in prompt.exemplars(text=text)] for text in {texts}]"
    assert venv.evaluate_expression(expression, path) == expected_ids
    # The model returns empty responses, so only the classifier can answer.
    expression = f"[prompt.answer(lambda _: '', text=text) for text in {texts}]"
    assert venv.evaluate_expression(expression, path) == ["red", None]

    embedder_name = "intfloat/e5-small-v2"
    path = write_modified_prompt(tmp_path, PER_QUERY_PROMPT, "selector", embedder=embedder_name)
    assert f"{embedder_name} needs the full install" in venv.render_request(path)

    similarity = {"kind": "likelihood", "model": "any", "revision": None, "dtype": None}
    path = write_modified_prompt(
        tmp_path, PER_QUERY_PROMPT, "selector", similarity=similarity, neighbours=4
    )
    assert "likelihood needs the full install" in venv.render_request(path)


def test_runtime_wheel_renders_static_and_per_query_prompts_as_evaluated(repository, tmp_path):
    wheel_path = build_wheel(format_runtime_url(repository), tmp_path)
    venv = VirtualEnvironment(tmp_path / "venv")
    venv.install_packages(wheel_path)
    check_base_install(venv, tmp_path)
    venv.install_packages("--no-compile", f"{wheel_path}[per-query]")
    check_per_query_install(venv, tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("python", ["python3.14", "python3.15"])
def test_documented_git_install_works_with_latest_dependencies(repository, tmp_path, python):
    if not shutil.which(python):
        pytest.skip(f"needs {python}")
    venv = VirtualEnvironment(tmp_path, python)
    url = format_runtime_url(repository)
    venv.install_packages(f"explora-runtime @ {url}", environment=None)
    assert venv.render_request(STATIC_PROMPT) == EXPECTED_REQUESTS[STATIC_PROMPT]
    venv.install_packages(f"explora-runtime[per-query] @ {url}", environment=None)
    assert venv.render_request(PER_QUERY_PROMPT) == EXPECTED_REQUESTS[PER_QUERY_PROMPT]
    assert venv.size_megabytes + EMBEDDER_MEGABYTES < 300


def test_full_wheel_contains_every_file_in_one_package(repository, tmp_path):
    subpackage_by_directory = {"explora": "", "flows": "flows", "tasks": "tasks", "data": "bundled"}
    expected_paths = {
        Path("explora", subpackage, path.relative_to(repository / directory))
        for directory, subpackage in subpackage_by_directory.items()
        for path in (repository / directory).rglob("*")
        if path.is_file()
    }
    with zipfile.ZipFile(build_wheel(repository, tmp_path)) as wheel:
        wheel_paths = {Path(name) for name in wheel.namelist() if ".dist-info/" not in name}
    assert wheel_paths == expected_paths


def test_runtime_requirements_are_subset_of_full_requirements():
    full_project, runtime_project = (
        tomllib.loads((directory / "pyproject.toml").read_text())["project"]
        for directory in (REPOSITORY_ROOT, REPOSITORY_ROOT / "runtime")
    )
    per_query_requirements = runtime_project["optional-dependencies"]["per-query"]
    runtime_requirements = {*runtime_project["dependencies"], *per_query_requirements}
    assert runtime_requirements <= set(full_project["dependencies"])
    assert runtime_project["requires-python"] == full_project["requires-python"]
