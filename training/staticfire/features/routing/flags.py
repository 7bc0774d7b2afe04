"""The routers that a model may hold, and the flags that say how their scores are combined."""

from typing import Annotated, Literal

from pydantic import Field

from staticfire.config.flags import Flags, Text

Method = Literal["combined", "encoder", "model", "probe", "tfidf", "bm25"]
TFIDF_WEIGHT = 1.25
WEIGHTS_WITH_PROBE = {"model": 0.5, "probe": 2.0}
"""These two are for a router whose weights were not fitted."""

TfidfWeight = Annotated[float, Field(ge=0, le=100)]
WantedPrecision = Annotated[float, Field(gt=0, lt=1)]


class CombiningFlags(Flags):
    """Routers."""

    tfidf_weight: TfidfWeight | None = None
    """The weight of TF-IDF's log-probabilities in the combined router. Without it: the one that training fitted."""


class RouterEvaluationFlags(CombiningFlags):
    """Routers."""

    off_topic: Text | None = None
    """A file of queries that the router should refuse. Without it: 50 model-written ones on general subjects."""
    encoder: Text | None = None
    """For a router without an encoder, the frozen one to compare it with, or none. Without it: all-mpnet-base-v2."""


ROUTER_VERSION = 1
"""That of held_out.json, and of each file that came with the sentence encoder."""
