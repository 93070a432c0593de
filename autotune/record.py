"""The base of everything that is stored or sent between processes."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    def but(self, **changes: Any) -> Self:
        copy = self.model_copy(update=changes)
        # Cached properties are kept beside the fields, and would answer for the old values.
        for cached in copy.__dict__.keys() - type(self).model_fields:
            del copy.__dict__[cached]
        return copy
