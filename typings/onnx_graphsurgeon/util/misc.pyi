from typing import Any

class SynchronizedList(list[Any]):
    parent_obj: object
    field_name: str
