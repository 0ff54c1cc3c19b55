from . import plot as plot
from .agents.actor_critic.exploration_noise import Chaos as Chaos, Noise as Noise
from .agents.chaotic_actor_critic import ChaoticActorCritic as ChaoticActorCritic
from .agents.chaotic_q import ChaoticQ as ChaoticQ
from .agents.common.exploration import (
    VDBE as VDBE,
    Boltzmann as Boltzmann,
    CountBonus as CountBonus,
    EpsilonGreedy as EpsilonGreedy,
    Exploration as Exploration,
    Greedy as Greedy,
    Optimistic as Optimistic,
)
from .agents.common.input_scaling import InputScaling as InputScaling
from .agents.common.readout import Traces as Traces
from .agents.common.reward_scaling import RewardScaling as RewardScaling
from .agents.common.schedules import (
    Constant as Constant,
    Linear as Linear,
    PowerLaw as PowerLaw,
    Schedule as Schedule,
)
from .agents.fisher_eigen import FisherEigen as FisherEigen
from .agents.least_squares_q import LeastSquaresQ as LeastSquaresQ
from .agents.network_q import NetworkQ as NetworkQ
from .agents.random_vector_q import RandomVectorQ as RandomVectorQ
from .agents.self_tuning import SelfTuningChaoticQ as SelfTuningChaoticQ
from .agents.tabular_q import TabularQ as TabularQ
from .analysis.csv_export import save_csv as save_csv
from .analysis.exact import optimal_values as optimal_values, policy_values as policy_values
from .analysis.exploration import (
    ActionEntropy as ActionEntropy,
    Coverage as Coverage,
    ExcessSteps as ExcessSteps,
    Visits as Visits,
)
from .analysis.lyapunov import lyapunov_spectrum as lyapunov_spectrum
from .analysis.replicator import (
    averaged_fisher_eigen as averaged_fisher_eigen,
    replicator_step as replicator_step,
)
from .analysis.reservoir_exponents import (
    ClosedLoopExponent as ClosedLoopExponent,
    DrivenExponent as DrivenExponent,
    FreeExponent as FreeExponent,
)
from .analysis.statistics import (
    compare as compare,
    interval as interval,
    recovery as recovery,
    select_best as select_best,
    summary as summary,
)
from .backend.numerics import normal as normal
from .control.baselines import no_control as no_control
from .control.lqr import lqr as lqr
from .control.metrics import (
    control_time as control_time,
    evaluate_control as evaluate_control,
    share_held as share_held,
)
from .control.minimum_time import least_control_time as least_control_time
from .control.ogy import ogy as ogy
from .control.pyragas import pyragas as pyragas
from .core.components import component as component, derived as derived, field as field
from .core.interfaces import (
    Agent as Agent,
    Box as Box,
    Clock as Clock,
    Probe as Probe,
    Spec as Spec,
    Step as Step,
    Task as Task,
    TimeStep as TimeStep,
)
from .dynamics.identification.fitting import fit_model as fit_model
from .dynamics.identification.model import ReservoirModel as ReservoirModel
from .envs.adapters.gymnax_task import GymnaxTask as GymnaxTask
from .envs.adapters.python_task import PythonTask as PythonTask
from .envs.cart_pole import CartPole as CartPole
from .envs.centering import Centering as Centering
from .envs.chaotic.classic_maps import (
    HenonControl as HenonControl,
    LogisticControl as LogisticControl,
)
from .envs.chaotic.flow_control import FlowControl as FlowControl
from .envs.chaotic.kuramoto_sivashinsky import KuramotoSivashinsky as KuramotoSivashinsky
from .envs.chaotic.lorenz import LorenzControl as LorenzControl, LorenzWing as LorenzWing
from .envs.chaotic.mackey_glass import (
    MackeyGlass as MackeyGlass,
    MackeyGlassControl as MackeyGlassControl,
)
from .envs.chaotic.map_control import MapControl as MapControl
from .envs.finite import FiniteTask as FiniteTask
from .envs.finite_mdp import FiniteMDP as FiniteMDP
from .envs.mazes.grid_world import (
    GridWorld as GridWorld,
    blocking_maze as blocking_maze,
    shortcut_maze as shortcut_maze,
)
from .envs.mazes.layout import Map as Map
from .envs.model_task import ModelTask as ModelTask
from .envs.t_maze import TMaze as TMaze
from .envs.wrappers.binned import Binned as Binned, Partition as Partition
from .envs.wrappers.changing import Changing as Changing
from .envs.wrappers.levels import Levels as Levels
from .interop.conversion import to_gymnasium as to_gymnasium
from .reservoirs.reservoir import MixedTimeScales as MixedTimeScales, Reservoir as Reservoir
from .reservoirs.wirings import (
    Diagonals as Diagonals,
    GivenMatrix as GivenMatrix,
    Orthogonal as Orthogonal,
    Random as Random,
    Ring as Ring,
    SmallWorld as SmallWorld,
    Wiring as Wiring,
)
from .saving.models import load_model as load_model, save_model as save_model
from .saving.runs import load_run as load_run, save_run as save_run
from .search.tuning import tune as tune
from .sweeps.replay import replay as replay, trained as trained
from .sweeps.store import load as load
from .sweeps.sweep import sweep as sweep
from .training.conformance import check as check
from .training.controller import Controller as Controller
from .training.probes import Average as Average, Mean as Mean
from .training.recording import trace as trace
from .training.run import Run as Run
from .training.train import evaluate as evaluate, train as train

__version__: str
