"""A run's components. They are built for one window, so a new window gets new ones."""

from mbrl_il.collectors.episodes import Curious, EpisodeCollector, Noisy, Uniform
from mbrl_il.config.refitting import refitted
from mbrl_il.config.settings import Settings
from mbrl_il.config.wiring import build_components, shipped_only
from mbrl_il.data import Dataset, Transitions
from mbrl_il.errors import InputError
from mbrl_il.identification.perception import Perception
from mbrl_il.masking.learning import MaskLearner
from mbrl_il.policies import ExternalPolicy
from mbrl_il.runs.rehearsal import rehearse, share_state
from mbrl_il.runs.safeguards import Safeguards
from mbrl_il.shielding.planners import LimitedPlanner
from mbrl_il.shielding.warden import Warden
from mbrl_il.storage.capture import Anchors
from mbrl_il.systems.system import System
from mbrl_il.trainer import Trainer
from mbrl_il.view import View

_REHEARSED_STEPS = 50
_BLIND_EXPLORERS = Curious, Noisy, Uniform  # to a channel that the model and the policy ignore


class UnfitError(Exception):
    """The components cannot take a window. The text ends a sentence that begins with "but"."""


class Parts:
    """The collector, the learner, the planner and the trackers, for the states of `view`."""

    def __init__(
        self,
        settings: Settings,
        view: View,
        system: System,
        data: Dataset,
        logs: Transitions | None,
        safeguards: Safeguards,
    ) -> None:
        self._declared, settings = settings, refitted(settings, view.problem)
        self.settings, self.view, self.system = settings, view, system
        self.data, self.logs, problem = data, logs, view.problem
        self.components = build_components(settings, problem, system.env)
        self._head_start = None
        if settings.simulator is not None:
            from mbrl_il.simulators.head_start import HeadStart  # few runs need that package

            self._head_start = HeadStart(settings, view, system.env, self.components, logs)
        self.safeguards = safeguards
        self.components["planner"] = safeguards.around(self.components["planner"], problem)
        self.collector, self.learner, self.planner, self.trackers = self.components.values()
        self.collector.system, self.masks = system, MaskLearner(problem)
        self.warden = None
        if isinstance(self.planner, LimitedPlanner):
            self.warden = Warden(self.collector, self.planner, safeguards.reported)
        outside = {"problem": problem, "system": system, "env": system.env, "data": data}
        outside |= {"observations": problem.observations, "actions": problem.actions}
        self.anchors = Anchors(self.components | {"masks": self.masks}, outside)

    def restrict(self, perception: Perception) -> None:
        """Rule out what these components cannot work with."""
        if self.view.window and self.settings.certificate is not None:
            raise InputError("The certificate needs an observation that is Markov, and no memory.")
        if self.collector.sets_states:
            why = "the collector sets the env's state, whose past is then unknown."
            if self.view.window:
                raise InputError(f"There can be no memory, since {why}")
            perception.refuse(why)
        if self.view.window and self.logs and 2 * self.logs.follows().sum() < len(self.logs):
            raise InputError(
                "Memory needs successive steps, but most rows of the logs do not begin where the "
                "one before ended. Keep them in the order in which they were taken."
            )
        perception.counts |= self.learner.one_shot and self.view.problem.pairs > 0
        # The user's own code may steer by any channel, as an interlock does.
        explorer = getattr(self.collector, "explorer", None)
        ours = type(self.collector) is EpisodeCollector and type(explorer) in _BLIND_EXPLORERS
        perception.gates &= ours and not isinstance(self.planner.plan().policy, ExternalPolicy)

    def install(self) -> None:
        """Make the system show the states that these components take."""
        self.system.look_through(self.view, self.data.all() if len(self.data) else None)

    def start_ahead(self) -> float:
        """Train in the simulator, if there is one and that is not done. Returns the seconds."""
        return self._head_start.train() if self._head_start else 0.0

    def through(self, view: View) -> "Parts":
        """Untrained components for `view`."""
        if view.is_plain and self.view.is_plain and view.problem is self.view.problem:
            self.view = view
            return self
        return Parts(self._declared, view, self.system, self.data, self.logs, self.safeguards)

    def caught_up(self, view: View, seed: int) -> "Parts":
        """Components for `view` that know all the data: these, if they can be kept.

        New ones learn from every round again, which takes no real step. If they fail, these are
        untouched.
        """
        same_width = view.problem is self.view.problem
        if view is self.view or (same_width and not self._head_start):
            self.view = view
            return self
        try:
            parts = self.through(view)
            if share_state(parts.components, self.components):
                raise UnfitError("a component was given already built. Give its class instead.")
            if self.settings.rehearse and not shipped_only(self.settings):  # for the explorer
                rehearse(parts.settings, view.problem, parts.components, _REHEARSED_STEPS)
            parts.start_ahead()
            trainer = Trainer(
                view.problem, parts.learner, parts.planner, Dataset(), seed, view, parts.masks
            )
            for index in range(self.data.rounds):
                trainer.learn(self.data.batch(index))
        except UnfitError:
            raise
        except Exception as error:  # such as a user's model with the observation's width built in
            first = error.__cause__ or error
            cause = f"{type(first).__name__}: {first}"
            raise UnfitError(f"the components failed on wider states. {cause}") from error
        counts = vars(self.collector).items()  # such as the steps so far, and whose turn it is
        vars(parts.collector).update({k: v for k, v in counts if isinstance(v, int | float)})
        return parts
