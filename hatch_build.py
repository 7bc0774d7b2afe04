"""Puts a copy of modal_app.py into the wheel, for `staticfire launch`. An editable install uses the checkout's own."""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CopyModalApp(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":
            # In a folder of its own, because Modal puts that folder on the import path.
            build_data["force_include"]["modal_app.py"] = "staticfire/cli/app/modal_app.py"
