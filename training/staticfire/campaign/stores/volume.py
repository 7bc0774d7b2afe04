"""A store on a Modal volume.

A volume has no atomic step. So a revision counts once it is in the shared Dict, under a key that only one writer
can put. It is then copied to a file of its own, because Modal drops a Dict's entries after a week without use.
"""

from staticfire.campaign.state import State
from staticfire.campaign.stores.store import STATE_FILE, Store, encoded, follows
from staticfire.cloud.on_modal import VolumeFiles, modal_errors, shared_dict
from staticfire.config.errors import UnreachableError

_KEPT_REVISIONS = 10


class VolumeStore(VolumeFiles, Store):
    def __init__(self, volume: str, campaign: str) -> None:
        super().__init__(volume, f"campaigns/{campaign}")
        self._key = f"campaign/{volume}/{campaign}"
        self._shared = shared_dict()

    def check(self) -> None:
        self.names("")

    def read(self) -> State | None:
        state = None
        if revisions := self.names("state"):
            content = self.read_bytes(path := f"state/{revisions[-1]}/{STATE_FILE}")
            if content is None:
                raise UnreachableError(f"The volume lists {path}, and does not give it.")
            state = State.parse(content, path)
        with modal_errors():
            while newer := self._shared.get(self._key_after(state)):
                state = State.parse(newer, "The campaign's state in Modal's Dict")
        return state

    def replace(self, state: State) -> bool:
        if not follows(state, stored := self.read()):
            return False
        with modal_errors():
            if not self._shared.put(self._key_after(stored), encoded(state), skip_if_exists=True):
                return False
        self.upload({f"state/{state.revision:09}/{STATE_FILE}": encoded(state)})
        for old in self.names("state")[:-_KEPT_REVISIONS]:
            self.remove(f"state/{old}")
        return True

    def _key_after(self, state: State | None) -> str:
        return f"{self._key}/{state.id}/{state.revision + 1}" if state else f"{self._key}/first"
