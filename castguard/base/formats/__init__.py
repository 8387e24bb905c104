"""The files that users keep, as pydantic models. Each opens in every later release."""
