"""The methods, by name. Their modules import torch only once a run starts."""

from limpet.lab.methods import bounds, penalties
from limpet.lab.methods.base import Method
from limpet.lab.methods.dark_replay import DarkReplay
from limpet.lab.methods.distillation import LearningWithoutForgetting
from limpet.lab.methods.nearest_mean import NearestMean
from limpet.lab.methods.replay import Replay
from limpet.lab.methods.ridge import Ridge
from limpet.lab.methods.synaptic_intelligence import SynapticIntelligence

__all__ = ["METHODS", "Method"]

METHODS: dict[str, type[Method]] = {
    "none": bounds.Unprotected,
    "joint": bounds.Joint,
    "l2": penalties.L2,
    "ewc-exact": penalties.ExactEWC,
    "ewc-online": penalties.OnlineEWC,
    "ewc-exact-500": penalties.ExactEWCOn500,
    "ewc-sample": penalties.SampledEWC,
    "ewc-empirical": penalties.EmpiricalEWC,
    "ewc-batched": penalties.BatchedEWC,
    "hf-momentum": penalties.AlongMomentum,
    "hf-eigenvector": penalties.AlongEigenvector,
    "kronecker": penalties.Kronecker,
    "kronecker-merged": penalties.MergedKronecker,
    "kronecker-tuned": penalties.TunedKronecker,
    "kronecker-rotated": penalties.RotatedKronecker,
    "kronecker-preconditioned": penalties.PreconditionedKronecker,
    "si": SynapticIntelligence,
    "mas": penalties.MemoryAwareSynapses,
    "lwf": LearningWithoutForgetting,
    "replay": Replay,
    "der": DarkReplay,
    "nearest-mean": NearestMean,
    "ridge": Ridge,
}
