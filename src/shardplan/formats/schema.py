"""The keys of documents: validating them with one readable error, and leaving out defaults."""

from enum import Enum
from typing import Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from shardplan.model.errors import InputError, unknown_name


class Schema(BaseModel):
    """Keys may be in any letter case. An unknown key is an error that suggests the nearest."""

    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        fields = cls.__pydantic_fields__
        if not isinstance(data, dict) or data.keys() <= fields.keys():
            return data
        cleaned = {}
        for key, value in data.items():
            name = str(key).strip().lower().replace("-", "_")
            if name not in fields:
                raise InputError(unknown_name("key", str(key), fields))
            if name in cleaned:
                raise InputError(f"the key {name!r} appears twice")
            cleaned[name] = value
        return cleaned


ModelT = TypeVar("ModelT", bound=BaseModel)


def validate(schema: type[ModelT], document: Any) -> ModelT:
    """Checks a document. The error gives the place, as in `devices[0].memory`, and the cause."""
    try:
        return schema.model_validate(document)
    except ValidationError as failure:
        error = max(failure.errors(), key=lambda error: error["type"] == "value_error")
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])
        place = "".join(steps).lstrip(".")
        if error["type"] == "value_error":
            cause = str(error["ctx"]["error"])
        elif error["type"] == "missing":
            cause = "this key is required"
        elif error["type"] == "model_type":
            cause = f"expected keys and values, not {error['input']!r:.60}"
        else:
            cause = f"{error['msg'][0].lower()}{error['msg'][1:]}, not {error['input']!r:.60}"
        raise InputError(f"{place}: {cause}" if place else cause) from None


def member_of(choices: type[Enum]) -> BeforeValidator:
    """A validator that looks a member up as the enum itself does, with its spellings and errors."""
    # Pydantic reads a validator's signature, and an enum class has none that suits every Python.
    return BeforeValidator(lambda name: choices(name))


def without_empty(**fields: Any) -> dict[str, Any]:
    """For writing: leaves out what is false, zero or empty, which is what a reader defaults to."""
    return {key: value for key, value in fields.items() if value}
