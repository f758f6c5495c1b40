"""`explora data`: downloading a public data set."""

import shutil
from argparse import Namespace
from http.client import HTTPException
from importlib.resources import files
from pathlib import Path
from urllib.request import urlopen

import yaml

from explora._util.files import write_atomically, write_json
from explora._util.progress import print_status
from explora.cli import CommandOutput
from explora.core.errors import InputError, RunError
from explora.dataset import synth

SYNTH_ROW_COUNT = 2500
DOWNLOAD_TIMEOUT_SECONDS = 60


def run_data(arguments: Namespace) -> CommandOutput:
    """Download a data set and copy its config. Existing files stay, since they may have edits."""
    name, bundled_directory = arguments.name, files("explora.bundled")
    sources = yaml.safe_load((bundled_directory / "sources.yaml").read_text("utf-8"))
    if name not in sources:
        raise InputError(f"no data set {name!r}; there are {', '.join(sources)}")
    source, output_directory = sources[name], arguments.to or Path(name)
    for remote_path in source["files"]:
        if not (path := output_directory / Path(remote_path).name).exists():
            print_status(f"Downloading {path}")
            url = f"{arguments.mirror.rstrip('/')}/{source['repository']}/{remote_path}"
            _download_file(url, path)
    if name == "synth" and not (path := output_directory / "synth.json").exists():
        write_json(path, synth.generate_dataset(SYNTH_ROW_COUNT, seed=0))
    config_path = output_directory / f"{name}.yaml"
    for file_name in (config_path.name, *source.get("bundled", ())):
        if not (path := output_directory / file_name).exists():
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes((bundled_directory / path.name).read_bytes())
    result = {"config": str(config_path), "credit": source["credit"], "licence": source["licence"]}
    return result, _print_attribution


def _download_file(url: str, path: Path) -> None:
    try:
        with (
            urlopen(url, timeout=DOWNLOAD_TIMEOUT_SECONDS) as response,
            write_atomically(path) as temporary_path,
        ):
            with temporary_path.open("wb") as file:
                shutil.copyfileobj(response, file)
            if response.length:
                raise RunError(
                    f"{url}: the download is truncated; {response.length:,} bytes are missing"
                )
    except (OSError, HTTPException, ValueError) as error:
        raise RunError(f"{url}: {error}") from None


def _print_attribution(result: dict[str, str]) -> None:
    print(f"{result['credit']}\nLicence: {result['licence']}\nConfig: {result['config']}")
