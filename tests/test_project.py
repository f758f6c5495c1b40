"""The documentation and the package layout are consistent with the code."""

import re
import shlex

import pytest

from explora.cli import main
from explora.cli.parser import build_parser
from explora.config import Config
from explora.config.loader import collect_config_keys, load_config
from explora.core.results import Summary
from explora.optimizers import OPTIMIZERS, resolve_optimizer

from conftest import REPOSITORY_ROOT
from scripted import write_csv

DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
PAGES = {
    path: path.read_text() for path in [*REPOSITORY_ROOT.glob("*.md"), *DOCS_DIRECTORY.glob("*.md")]
}
README = PAGES[REPOSITORY_ROOT / "README.md"]
MODEL_SECTIONS = ("model", "final_model", "teacher", "judge")


def extract_code_blocks(markdown, language):
    return re.findall(rf"```{language}\n(.*?)```", markdown, re.DOTALL)


def extract_commands(markdown):
    """Return the arguments of each `explora` command in the shell blocks of `markdown`."""
    lines = "".join(extract_code_blocks(markdown, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("explora ")]


def extract_anchors(markdown):
    headings = re.findall(r"^#+ (.*)", markdown, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_readme_examples_run(project, server, monkeypatch):
    monkeypatch.chdir(project.directory)
    write_csv("tickets.csv", project.rows, header=("ticket", "team"))
    model_override = f"model={{engine: openai, name: scripted, base_url: '{server.url}'}}"
    overrides = ["--set", model_override, "--set", "search.budget=40"]
    for argv in extract_commands(README):
        assert main(argv if argv[0] == "init" else [*argv, *overrides]) == 0
    namespace = {}
    exec(extract_code_blocks(README, "python")[0], namespace)
    assert namespace["messages"][-1]["content"] == "Ticket: My parcel is late"


@pytest.mark.parametrize(
    "argv",
    [argv for markdown in PAGES.values() for argv in extract_commands(markdown)],
    ids=" ".join,
)
def test_documented_command_has_valid_options_settings_and_methods(argv):
    arguments = build_parser().parse_args(argv)
    config = load_config(REPOSITORY_ROOT / "data" / "gsm8k.yaml", getattr(arguments, "set", []))
    for method in getattr(arguments, "methods", config.search.method).split(","):
        assert resolve_optimizer(method, config)


def test_every_config_key_is_documented():
    reference = PAGES[DOCS_DIRECTORY / "configuration.md"] + PAGES[DOCS_DIRECTORY / "engines.md"]
    for key in collect_config_keys(Config).keys() - {"folder"}:
        section, *subkeys = key.split(".")
        # The model sections share one table, and a nested key appears in its parent's default.
        is_unqualified = subkeys and (section in MODEL_SECTIONS or len(subkeys) > 1)
        documented_name = subkeys[-1] if is_unqualified else key
        assert re.search(rf"[`{{ ]{documented_name}[`.:]", reference), key


def test_every_link_resolves():
    for page_path, markdown in PAGES.items():
        for link_path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", markdown):
            target_path = (page_path.parent / link_path).resolve() if link_path else page_path
            assert target_path.exists(), link_path
            if anchor:
                assert anchor in extract_anchors(PAGES.get(target_path, "")), page_path.name


def test_readme_lists_every_page():
    assert [path.name for path in DOCS_DIRECTORY.glob("*.md") if path.name not in README] == []


def test_every_command_is_documented():
    commands = re.findall(r"^    (\w+) ", build_parser().format_help(), re.MULTILINE)
    assert "select" in commands
    reference = PAGES[DOCS_DIRECTORY / "commands.md"]
    assert [command for command in commands if f"`explora {command}" not in reference] == []


def test_every_optimizer_is_documented():
    reference = PAGES[DOCS_DIRECTORY / "methods.md"]
    assert [method for method in OPTIMIZERS if f"`{method}`" not in reference] == []


def test_every_summary_field_is_documented():
    fields = Summary.__annotations__.keys() - {"explanations"}  # only `explain` returns that field
    reference = PAGES[DOCS_DIRECTORY / "commands.md"]
    assert [field for field in fields if f"`{field}`" not in reference] == []


def test_top_level_package_contains_only_subpackages():
    module_names = {path.stem for path in (REPOSITORY_ROOT / "explora").glob("*.py")}
    assert module_names == {"__init__", "__main__"}
