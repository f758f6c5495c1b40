"""The base class and shared field types of config sections."""

from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict

from explora._util.model_fields import copy_model, get_attribute_name

StringList = Annotated[
    list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value or [])
]
"""A list of strings, which may also be written as one string or as null."""


class ConfigSection(BaseModel):
    """An immutable section that rejects unknown keys. A field's alias is its key in the file."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, serialize_by_alias=True
    )

    def with_updates(self, **updates: object) -> Self:
        """Return an unvalidated copy with `updates`, each named by its key or its attribute."""
        return copy_model(self, updates)

    def has_explicit_value(self, key: str) -> bool:
        """Return whether the setting `key` was given, even if it equals the default."""
        return get_attribute_name(type(self), key) in self.model_fields_set
