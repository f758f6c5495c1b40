"""The validated config sections. `explora.config.loader` reads them from YAML."""

from explora.config.model import ModelConfig, PriceConfig
from explora.config.schema import (
    DATA_FILE_KEYS,
    Config,
    DataConfig,
    ExplainConfig,
    LimitsConfig,
    RayConfig,
    SearchConfig,
)
from explora.config.task import TaskConfig

__all__ = [
    "DATA_FILE_KEYS",
    "Config",
    "DataConfig",
    "ExplainConfig",
    "LimitsConfig",
    "ModelConfig",
    "PriceConfig",
    "RayConfig",
    "SearchConfig",
    "TaskConfig",
]
