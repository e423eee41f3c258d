"""What is fixed when a penalty is made."""

import json
from dataclasses import dataclass
from typing import Any

from limpet.errors import BadTypeError, BadValueError
from limpet.estimators.base import Estimator, require_estimator
from limpet.support.arguments import check_choice, check_number
from limpet.weights.adapters import FindAdapters


@dataclass(frozen=True)
class Settings:
    estimator: Estimator
    decay: float
    anchors: str
    calibrate: bool
    adapters: FindAdapters | None

    def __post_init__(self) -> None:
        require_estimator(self.estimator)
        check_choice("anchors", self.anchors, ["latest", "each"])
        check_choice("calibrate", self.calibrate, [False, True])
        object.__setattr__(self, "decay", check_number("decay", self.decay, most=1))
        if self.estimator.meaning().get("merge") and self.anchors == "each":
            raise BadValueError(
                'With merge=True there is a single anchor, so anchors="each" cannot apply. '
                'Use anchors="latest", or merge=False.'
            )
        if self.adapters is not None and not callable(self.adapters):
            raise BadTypeError(
                "`adapters` must be a function of the model, since adapters come and go, but got a "
                f"{type(self.adapters).__name__}. Pass `adapters=lora_adapters`, without calling "
                "it."
            )
        if self.adapters is not None and self.estimator.reads_momentum:
            raise BadValueError(
                "With `adapters=`, the base weights are measured, and no optimizer has momentum "
                'for those. Use HessianFree("eigenvector"), or a Fisher.'
            )

    def meaning(self) -> dict[str, Any]:
        """What a saved state must share with the penalty that loads it, as JSON values."""
        meaning = {
            "estimator": type(self.estimator).__name__,
            **self.estimator.meaning(),
            "decay": self.decay,
            "anchors": self.anchors,
            "calibrate": self.calibrate,
            **({} if self.adapters is None else {"adapters": True}),
        }
        return json.loads(json.dumps(meaning, default=repr))
