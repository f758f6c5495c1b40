"""Access to pydantic fields by key: the field's alias, or its attribute name if it has none."""

from collections.abc import Mapping

from pydantic import BaseModel


def get_attribute_name(model_type: type[BaseModel], key: str) -> str:
    """Return the attribute name of the field whose key or attribute name is `key`.

    Raise `TypeError` if `model_type` has no such field.
    """
    for name, field in model_type.model_fields.items():
        if key in (field.alias, name):
            return name
    raise TypeError(f"{model_type.__name__} has no field {key!r}")


def copy_model[M: BaseModel](model: M, updates: Mapping[str, object]) -> M:
    """Return a copy of `model` with `updates`, whose keys are checked and whose values are not."""
    by_attribute = {get_attribute_name(type(model), key): value for key, value in updates.items()}
    return model.model_copy(update=by_attribute)
