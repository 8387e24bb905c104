"""The base of every row in a stored document."""

from pydantic import BaseModel, ConfigDict

Number = int | float


class Record(BaseModel):
    # JSON has no infinity, so it is written as the string "Infinity".
    model_config = ConfigDict(ser_json_inf_nan="strings")
