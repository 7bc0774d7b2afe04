"""How a router's scores are combined."""

from typing import Annotated, Literal

from pydantic import Field

from training.flags import Flags

Method = Literal["combined", "model", "probe", "tfidf", "bm25"]
TFIDF_WEIGHT, PROBE_WEIGHT = 1.25, 2.0


class CombiningFlags(Flags):
    """Routers."""

    tfidf_weight: Annotated[float, Field(ge=0, le=100)] = TFIDF_WEIGHT
    """The weight of TF-IDF's log-probabilities in the combined router, where the model's have 1 and its probe's 2."""
